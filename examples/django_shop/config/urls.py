from django.apps import apps
from django.contrib import admin
from django.contrib.auth.views import LoginView, LogoutView
from django.urls import include, path
from shop.views import home

urlpatterns = [
    path("", home),
    path("login/", LoginView.as_view(), name="login"),
    path("logout/", LogoutView.as_view(), name="logout"),
    path("admin/", admin.site.urls),
    path("ai/", include("perdure.django.urls")),
]
if apps.is_installed("wagtail"):
    urlpatterns.append(path("cms/", include("wagtail.admin.urls")))
