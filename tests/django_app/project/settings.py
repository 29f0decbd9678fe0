"""Chosen by the environment that `tests.django_app.manage.Project` makes."""

import os
from pathlib import Path
from urllib.parse import urlsplit

BASE_DIR = Path(os.environ["PROJECT_FOLDER"])
SECRET_KEY = "the-secret-key-of-the-project-in-these-tests"
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "urls"
WSGI_APPLICATION = "wsgi.application"
STATIC_URL = "/static/"
USE_TZ, TIME_ZONE = True, "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
PERDURE = {}

INSTALLED_APPS = [
    *(f"django.contrib.{name}" for name in ("admin", "auth", "contenttypes", "sessions", "messages", "staticfiles")),
    "perdure.django",
    "shop",
]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.locale.LocaleMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
]
_PROCESSORS = [
    "django.template.context_processors.request",
    "django.contrib.auth.context_processors.auth",
    "django.contrib.messages.context_processors.messages",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {"context_processors": _PROCESSORS},
    }
]

DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": BASE_DIR / "db.sqlite3"}}
if (_url := urlsplit(os.environ["PROJECT_DATABASE"])).scheme:
    _server = {"NAME": _url.path[1:], "USER": _url.username, "HOST": _url.hostname, "PORT": _url.port}
    DATABASES = {"default": {"ENGINE": "django.db.backends.postgresql", **_server}}

if os.environ["PROJECT_WAGTAIL"]:
    INSTALLED_APPS += [
        "wagtail.users",
        "wagtail.search",
        "wagtail.documents",
        "wagtail.images",
        "wagtail.admin",
        "wagtail",
        "taggit",
    ]
    WAGTAIL_SITE_NAME, WAGTAILADMIN_BASE_URL = "Shop", "http://localhost"

exec(os.environ["PROJECT_SETTINGS"])
