from django.contrib.auth.views import LogoutView
from django.urls import path
from django.views.generic import RedirectView

from dashboard import job_list, job_page, sign_in, submit

urlpatterns = [
    path("", RedirectView.as_view(pattern_name="jobs")),
    path("jobs/", job_list.job_list, name="jobs"),
    path("jobs/<int:job_id>/", job_page.job_page, name="job"),
    path("jobs/<int:job_id>/cancel/", job_page.cancel, name="cancel"),
    path("jobs/<int:job_id>/hold/", job_page.hold, name="hold"),
    path("jobs/<int:job_id>/release/", job_page.release, name="release"),
    path("submit/", submit.submit_page, name="submit"),
    path("submit/example/", submit.run_example, name="example"),
    path("sign-in/", sign_in.SignIn.as_view(), name="sign-in"),
    path("sign-in/<int:user_id>/<str:token>/", sign_in.follow_link, name="sign-in-link"),
    path("sign-out/", LogoutView.as_view(), name="sign-out"),
]
