# cp .env.example .env, fill it in, then: docker compose up --build
name: perdure

x-stores: &stores
  PERDURE_DATABASE_URL: postgresql://perdure:${POSTGRES_PASSWORD:?set it in .env}@postgres/perdure
  PERDURE_REDIS_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0

x-app: &app
  build:
    context: .
    args:
      APP: ${APP:-examples/service.py}
  env_file: .env
  init: true
  restart: unless-stopped
  stop_grace_period: 45s # requests get 10 s, and then running tools 25 s
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  depends_on:
    postgres: { condition: service_healthy }
    redis: { condition: service_started }

services:
  server:
    <<: *app
    command: [serve, --host, 0.0.0.0, --port, "8000", --concurrency, "0"]
    environment:
      <<: *stores
      PERDURE_API_KEY: ${PERDURE_API_KEY:?set it in .env}
    ports:
      - ${PUBLISH:-127.0.0.1:8000}:8000

  worker:
    <<: *app
    command: [worker]
    environment:
      <<: *stores
      PERDURE_MODEL: ${PERDURE_MODEL:?set it in .env}
      # Tools run here, and have no use for what lets a caller in.
      PERDURE_API_KEY: ""
      PERDURE_JWT_SECRET: ""
    healthcheck:
      disable: true # it serves no HTTP, and its supervisor replaces a process that dies

  postgres:
    image: postgres:15
    restart: unless-stopped
    environment:
      POSTGRES_USER: perdure
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    healthcheck:
      # Over TCP, which is closed while the image prepares a new database.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, perdure]
      interval: 2s
      retries: 30
    volumes:
      - postgres:/var/lib/postgresql/data

  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]

volumes:
  postgres:
