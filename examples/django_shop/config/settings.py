"""For development only. Perdure needs just its line in `INSTALLED_APPS`, and one in `urls.py`."""

import os
import secrets
from importlib.util import find_spec
from pathlib import Path

from django.core.exceptions import ImproperlyConfigured

DATA = Path(os.environ.get("SHOP_DATA") or Path(__file__).resolve().parents[1] / "data")
DATA.mkdir(mode=0o700, parents=True, exist_ok=True)
if not (_key := DATA / "secret_key").exists():
    _key.write_text(secrets.token_urlsafe(50))

SECRET_KEY = _key.read_text()
DEBUG = True
ROOT_URLCONF = "config.urls"
STATIC_URL = "/static/"
LOGIN_URL, LOGIN_REDIRECT_URL, LOGOUT_REDIRECT_URL = "login", "/", "/"
USE_TZ, TIME_ZONE = True, "UTC"
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": DATA / "shop.sqlite3"}}

INSTALLED_APPS = [
    "shop",
    "perdure.django",
    "django.contrib.admin",
    "django.contrib.auth",
    "django.contrib.contenttypes",
    "django.contrib.sessions",
    "django.contrib.messages",
    "django.contrib.staticfiles",
]
MIDDLEWARE = [
    "django.middleware.security.SecurityMiddleware",
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.common.CommonMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
    "django.contrib.messages.middleware.MessageMiddleware",
    "django.middleware.clickjacking.XFrameOptionsMiddleware",
]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "APP_DIRS": True,
        "OPTIONS": {
            "context_processors": [
                "django.template.context_processors.request",
                "django.contrib.auth.context_processors.auth",
                "django.contrib.messages.context_processors.messages",
            ]
        },
    }
]

if os.environ.get("SHOP_WAGTAIL"):
    if not find_spec("wagtail"):
        raise ImproperlyConfigured("Wagtail is not installed. Run: pip install wagtail")
    INSTALLED_APPS += [f"wagtail.{name}" for name in ("users", "documents", "images", "search", "admin")]
    INSTALLED_APPS += ["wagtail", "taggit"]
    WAGTAIL_SITE_NAME, WAGTAILADMIN_BASE_URL, MEDIA_ROOT = "Shop", "http://127.0.0.1:8000", DATA / "media"
    WAGTAIL_ENABLE_UPDATE_CHECK, WAGTAIL_GRAVATAR_PROVIDER_URL = False, None  # both would call other sites
