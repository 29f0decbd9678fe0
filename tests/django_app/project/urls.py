from django.apps import apps
from django.contrib import admin
from django.urls import include, path

urlpatterns = [path("ai/", include("perdure.django.urls"))]
if apps.is_installed("django.contrib.admin"):
    urlpatterns.append(path("admin/", admin.site.urls))
if apps.is_installed("wagtail.admin"):
    urlpatterns.append(path("cms/", include("wagtail.admin.urls")))
