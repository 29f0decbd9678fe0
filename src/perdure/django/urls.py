from django.urls import re_path

from perdure.django import views

app_name = "perdure"
urlpatterns = [re_path(r"^(?P<path>[\s\S]*)\Z", views.api, name="api")]
