import io
import os
from unittest import mock, skipUnless

from asgiref.sync import sync_to_async
from django import VERSION
from django.apps import apps
from django.conf import settings
from django.contrib.admin.models import LogEntry
from django.contrib.auth.models import Permission, User
from django.core import mail, serializers
from django.core.management import CommandError, call_command
from django.db import connection
from django.test import SimpleTestCase, TestCase, override_settings
from django.test.utils import CaptureQueriesContext
from django.views.debug import ExceptionReporter

from perdure import Agent, Budget, RunFailed
from perdure.django import conf, submit
from perdure.django.models import Credential, ModelEntry
from perdure.models import Fallback
from perdure.testing import drain
from tests.provider import Provider, fails

# It looks like no provider's key, so that no pattern masks it, and is in pieces, as error reports quote source.
KEY = "planted" + "0123456789"
OTHER_SECRET = "another secret, which is long enough to be one"


class Case(TestCase):
    def setUp(self):
        self.provider = self.enterContext(Provider(default="Hello"))
        self.elsewhere = self.enterContext(Provider(default="Elsewhere"))

    def entry(self, name="fast", key=KEY, **fields):
        credential = Credential(name=name, provider="openai-chat", base_url=self.provider.url)
        credential.set_key(key)
        credential.save()
        return ModelEntry.objects.create(name=name, credential=credential, model=f"{name}-model", **fields)

    def ask(self, model="db:fast", **options):
        return Agent("helper", model=model).run_sync("Hi", **options)

    def failure(self, model="db:fast"):
        with self.assertRaises(RunFailed) as caught:
            self.ask(model)
        return str(caught.exception)

    def keys_sent(self):
        return [request.headers.get("Authorization") for request in self.provider.received]

    def assert_nowhere(self, *texts):
        """Neither in these texts nor in any table."""
        with connection.cursor() as cursor:
            for table in connection.introspection.table_names():
                cursor.execute(f'SELECT * FROM "{table}"')
                texts += (cursor.fetchall(),)
        self.assertIn("gAAAA", str(texts))  # the ciphertext, so the tables were read
        for text in texts:
            self.assertNotIn(KEY, str(text))


class Runs(Case):
    def test_a_durable_run_uses_the_default_with_its_settings_and_price(self):
        self.entry("slow", is_default=True)
        self.entry(is_default=True, settings={"temperature": 0.25}, input_price=1e6, output_price=2e6)
        with mock.patch.dict(conf.programs(), helper=Agent("helper").program):
            run = submit("helper", "Hi")
            drain()
            result = run.result_sync()
        self.assertEqual((result.output, result.usage.cost), ("Hello", 20))
        self.assertEqual([(r["model"], r["temperature"]) for r in self.provider.requests], [("fast-model", 0.25)])
        self.assertEqual(self.keys_sent(), [f"Bearer {KEY}"])
        self.assertEqual([entry.name for entry in ModelEntry.objects.filter(is_default=True)], ["fast"])

    async def test_an_async_caller(self):
        await sync_to_async(self.entry)()
        self.assertEqual((await Agent("helper", model="db:fast").run("Hi")).output, "Hello")

    def test_a_budget_knows_the_price_before_the_first_call(self):
        self.entry(input_price=1, output_price=1, context_window=4321)
        agent = Agent("helper", model=Fallback("db:fast"), hooks=[Budget(cost=1)])
        self.assertEqual(agent.run_sync("Hi").output, "Hello")
        self.assertEqual(agent.model.context_window, 4321)

    def test_the_default_comes_before_the_environment(self):
        self.assertIn("Pick a default entry", self.failure(None))
        with mock.patch.dict(os.environ, self.elsewhere.env):
            self.assertEqual(self.ask(None).output, "Elsewhere")
            self.entry(is_default=True)
            self.assertEqual(self.ask(None).output, "Hello")

    def test_a_missing_entry_names_the_others_and_can_be_fallen_back_from(self):
        self.entry()
        self.assertIn("(found: fast)", self.failure("db:gone"))
        with self.assertLogs("perdure"):
            self.assertEqual(self.ask(Fallback("db:gone", "db:fast")).output, "Hello")

    def test_the_environment_is_never_used(self):
        self.entry(key="")
        with mock.patch.dict(os.environ, self.elsewhere.env):
            self.ask()
            self.assertEqual(Credential(provider="openai").url, "https://api.openai.com/v1")
        self.assertEqual(self.keys_sent(), [None])

    def test_a_key_does_not_follow_a_change_made_with_no_form(self):
        self.entry()
        for change in {"base_url": self.elsewhere.url}, {"base_url": self.provider.url, "provider": "groq"}:
            Credential.objects.update(**change)
            self.assertIn("Type the key again", self.failure())
        self.assertEqual(self.provider.requests + self.elsewhere.requests, [])

    def test_rows_written_with_no_form_reach_no_file_and_set_no_option(self):
        self.entry(key="", settings={"base_url": self.elsewhere.url})
        self.assertIn("Remove 'base_url'", self.failure())
        ModelEntry.objects.update(settings=None)
        Credential.objects.update(base_url="file:///weights.gguf")
        self.assertIn("Enter a URL", self.failure())
        for provider in "local", "litellm":
            Credential.objects.update(provider=provider, base_url=self.provider.url)
            self.assertIn("cannot be used from the database", self.failure())
        self.assertEqual(self.provider.requests + self.elsewhere.requests, [])

    def test_a_key_that_the_provider_quotes_is_in_no_event_or_response(self):
        self.entry(is_default=True)
        self.provider.add(fails(401, f"{KEY} is wrong"))
        self.client.force_login(User.objects.create_superuser("root"))
        with mock.patch.dict(conf.programs(), helper=Agent("helper").program):
            run = submit("helper", "Hi")
            drain()
            shown = [self.client.get(f"/ai/{path}").getvalue() for path in (f"runs/{run.id}", "agents")]
        self.assertIn(b"[hidden] is wrong. Check its key in the admin", shown[0])
        self.assert_nowhere(shown, run.sync(run.journal()))

    def test_dumps_hold_ciphertext_that_can_be_loaded(self):
        credential, dump = self.entry().credential, io.StringIO()
        call_command("dumpdata", "perdure", stdout=dump)
        self.assert_nowhere(dump.getvalue(), repr(credential), vars(credential))
        ModelEntry.objects.all().delete()
        Credential.objects.all().delete()
        for row in serializers.deserialize("json", dump.getvalue()):
            row.save()
        self.ask()
        self.assertEqual(self.keys_sent(), [f"Bearer {KEY}"])


class WithNoDatabase(SimpleTestCase):
    def test_the_environment_names_the_model(self):
        with Provider("Hello") as provider, mock.patch.dict(os.environ, provider.env):
            self.assertEqual(Agent("helper").run_sync("Hi").output, "Hello")


class Rotation(Case):
    def rotate(self):
        call_command("rotateagentkeys", stdout=io.StringIO())

    def test_to_a_new_secret_key(self):
        self.entry()
        earlier = settings.SECRET_KEY
        with override_settings(SECRET_KEY=OTHER_SECRET):
            self.assertIn("SECRET_KEY_FALLBACKS", self.failure())
            with override_settings(SECRET_KEY_FALLBACKS=[earlier]):
                self.ask()
                self.rotate()
            self.ask()
        self.assertEqual(self.keys_sent(), [f"Bearer {KEY}"] * 2)

    def test_to_a_secret_of_its_own_and_on_to_the_next(self):
        self.entry()
        for secrets in OTHER_SECRET, [OTHER_SECRET * 2, OTHER_SECRET]:
            with override_settings(PERDURE={"ENCRYPTION_KEY": secrets}):
                self.rotate()
        with override_settings(PERDURE={"ENCRYPTION_KEY": OTHER_SECRET * 2}, SECRET_KEY="changed"):
            self.ask()
        self.assertEqual(self.keys_sent(), [f"Bearer {KEY}"])

    def test_one_unreadable_key_changes_none_and_stops_no_other_entry(self):
        self.entry()
        with override_settings(SECRET_KEY=OTHER_SECRET):
            self.entry("lost")
        before = list(Credential.objects.values())
        with self.assertRaisesRegex(CommandError, "Nothing was changed.*'lost'.*type the key again"):
            self.rotate()
        self.assertEqual(list(Credential.objects.values()), before)
        self.assertEqual(self.ask().output, "Hello")

    def test_a_short_secret_is_refused(self):
        with override_settings(PERDURE={"ENCRYPTION_KEY": "short"}), self.assertRaisesRegex(CommandError, "32 char"):
            self.rotate()


class DjangoAdmin(Case):
    credentials, entries = "/admin/perdure/credential/", "/admin/perdure/modelentry/"
    add, edit, history = "add/", "{}/change/", "{}/history/"

    def setUp(self):
        super().setUp()
        self.user = User.objects.create_user("staff", is_staff=True)
        self.user.user_permissions.set(Permission.objects.filter(codename__regex="_(credential|modelentry|admin)$"))
        self.client.force_login(self.user)

    def post(self, pk=None, **fields):
        data = {"name": "fast", "provider": "openai-chat", "base_url": self.provider.url, **fields}
        return self.client.post(self.credentials + (self.edit.format(pk) if pk else self.add), data)

    def post_entry(self, credential, **fields):
        data = {"name": "fast", "credential": credential.pk, "model": "m", **fields}
        return self.client.post(self.entries + self.add, data)

    def logged(self):
        return LogEntry.objects.count()

    def test_from_the_forms_to_a_run_with_the_key_shown_nowhere(self):
        with CaptureQueriesContext(connection) as queries:
            self.assertEqual(self.post(api_key="first").status_code, 302)
            credential = Credential.objects.get()
            self.assertEqual(self.post(credential.pk, api_key=f" {KEY}\n").status_code, 302)
            self.assertEqual(self.post(credential.pk, name="renamed").status_code, 302)
            self.assertEqual(self.post_entry(credential, is_default="on").status_code, 302)
            sql = str(queries.captured_queries)
        pages = [self.credentials + page.format(credential.pk) for page in ("", self.edit, self.history)]
        responses = [self.client.get(page) for page in (*pages, self.entries)]
        for response in responses:
            self.assertContains(response, "renamed")
        self.assertEqual(self.logged(), 4)
        self.assertIn("gAAAA", sql)
        self.assert_nowhere(sql, *(response.content for response in responses))
        self.ask(None)
        self.assertEqual(self.keys_sent(), [f"Bearer {KEY}"])

    def test_a_form_with_errors_does_not_give_the_key_back(self):
        for fields in {"name": "", "api_key": KEY}, {"api_key": f"{KEY} é"}:
            self.assertNotContains(self.post(**fields), KEY)

    def test_a_new_destination_needs_the_key_again(self):
        pk = self.entry().credential.pk
        for change in {"base_url": self.elsewhere.url}, {"base_url": ""}, {"provider": "groq"}:
            self.assertContains(self.post(pk, **change), "Type the key again")
        self.assertEqual(self.ask().output, "Hello")
        self.post(pk, base_url=self.elsewhere.url, api_key="second")
        self.assertEqual(self.ask().output, "Elsewhere")
        self.assertEqual(self.elsewhere.received[0].headers["Authorization"], "Bearer second")

    def test_bad_input_is_explained(self):
        for fields, message in (
            ({"provider": "local"}, "valid choice"),
            ({"provider": "litellm"}, "valid choice"),
            ({"base_url": "file:///weights.gguf"}, "Enter a URL"),
            ({"base_url": self.provider.url.replace("//", "//me:word@")}, "Enter a URL"),
            ({"base_url": f"{self.provider.url}?key=1"}, "Enter a URL"),
            ({"base_url": ""}, "needs a key"),
            ({"base_url": "", "provider": "azure"}, "no URL of its own"),
        ):
            self.assertContains(self.post(**fields), message)
        credential = self.entry("other").credential
        for fields, message in (
            ({"settings": '{"api_key": "x"}'}, "go in a credential"),
            ({"settings": "[1]"}, "JSON object"),
            ({"input_price": 1}, "both prices"),
            ({"model": "../files"}, "cannot hold"),
        ):
            self.assertContains(self.post_entry(credential, **fields), message)

    def test_permissions_are_needed(self):
        credential = self.entry("other").credential
        self.user.user_permissions.remove(*Permission.objects.filter(content_type__app_label="perdure"))
        self.post(api_key=KEY)
        self.post(credential.pk, api_key=KEY)
        self.post_entry(credential)
        self.assertEqual([row.name for row in (*Credential.objects.all(), *ModelEntry.objects.all())], ["other"] * 2)
        self.assertIn(self.client.get(self.credentials).status_code, (302, 403))

    @override_settings(ADMINS=["admin@example.com" if VERSION >= (6,) else ("A", "a@example.com")])
    def test_error_reports_hide_the_key(self):
        self.client.raise_request_exception = False
        for broken in "perdure.django.credentials.MultiFernet.encrypt", "django.forms.CharField.validate":
            with mock.patch(broken, side_effect=OSError("It broke")):
                failed = self.post(api_key=KEY)
                report = ExceptionReporter(failed.wsgi_request, *failed.exc_info).get_traceback_html()
                with override_settings(DEBUG=True), self.assertLogs("django.request"):
                    page = self.post(api_key=KEY).content.decode()
            for text in report, page, mail.outbox.pop().body:
                self.assertIn("It broke", text)
                self.assertIn("api_key", text)
                self.assertNotIn(KEY, text)


@skipUnless(apps.is_installed("wagtail"), "needs Wagtail")
class WagtailAdmin(DjangoAdmin):
    credentials, entries = "/cms/model-credentials/", "/cms/model-entries/"
    add, edit, history = "new/", "edit/{}/", "history/{}/"

    def logged(self):
        return apps.get_model("wagtailcore.ModelLogEntry").objects.count()

    def test_a_credential_in_use_is_not_deleted(self):
        with self.captureOnCommitCallbacks(execute=True):
            credential = self.entry().credential
        self.assertLess(self.client.post(f"{self.credentials}delete/{credential.pk}/").status_code, 500)
        self.assertTrue(Credential.objects.exists())
