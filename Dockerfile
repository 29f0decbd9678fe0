FROM python:3.12-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN python -m venv /opt/perdure && /opt/perdure/bin/pip install --no-cache-dir "/source[postgres,redis,server]"

FROM python:3.12-slim
RUN useradd --uid 10001 --create-home perdure
COPY --from=build /opt/perdure /opt/perdure
ARG APP=examples/service.py
COPY ${APP} /app/agents.py
ENV PATH=/opt/perdure/bin:$PATH PYTHONUNBUFFERED=1 PERDURE_APP=/app/agents.py
# Without PERDURE_DATABASE_URL, the SQLite file goes under this folder.
WORKDIR /home/perdure
USER 10001
EXPOSE 8000
HEALTHCHECK --interval=10s --timeout=5s --start-period=30s \
    CMD ["python", "-c", "import http.client as h; c = h.HTTPConnection('127.0.0.1', 8000); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["perdure"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]
