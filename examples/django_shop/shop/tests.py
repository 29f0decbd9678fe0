from unittest.mock import patch

from django.contrib.auth.models import User
from django.test import Client, TestCase, override_settings

from perdure.testing import ScriptedModel, call, drain
from shop.agents import list_orders, refund, support
from shop.models import Order
from shop.seed import seed


def repeat_the_result(request):
    return request.messages[-1].results[0].text


@override_settings(PASSWORD_HASHERS=["django.contrib.auth.hashers.MD5PasswordHasher"])
class SupportTests(TestCase):
    def setUp(self):
        seed({"customer": "one", "staff": "two"})
        self.staff = Client()
        self.client.login(username="customer", password="one")
        self.staff.login(username="staff", password="two")
        Order.objects.create(pk=2001, customer=User.objects.create(username="other"), item="Kettle", price=30)

    def ask(self, tool_call):
        """Start a run whose model makes this call, and then answers with its result."""
        self.enterContext(patch.object(support, "model", ScriptedModel(tool_call, repeat_the_result)))
        started = self.client.post("/ai/runs", {"agent": "support", "input": "Help"}, "application/json")
        return self.read(started.json()["id"])

    def read(self, run_id):
        drain()
        return self.client.get(f"/ai/runs/{run_id}").json()

    def decide(self, run, action):
        form = {"run": run["id"], "id": run["pending"][0]["call_id"], "action": action}
        self.staff.post("/admin/perdure/approval/", form)
        return self.read(run["id"])

    def refunded(self):
        return [order.pk for order in Order.objects.filter(refunded=True)]

    def test_the_page_needs_a_login_and_shows_the_orders(self):
        self.assertContains(self.client.get("/"), "Teapot")
        self.assertRedirects(Client().get("/"), "/login/?next=/")

    def test_the_agent_reads_only_the_customers_orders(self):
        output = self.ask(call(list_orders))["output"]
        self.assertIn("Teapot", output)
        self.assertNotIn("Kettle", output)

    def test_a_refund_waits_for_staff(self):
        run = self.ask(call(refund, order=1001))
        own = f"/ai/runs/{run['id']}/approvals/{run['pending'][0]['call_id']}"
        self.assertEqual(self.client.post(own, {"approve": True}, "application/json").status_code, 403)
        self.assertEqual((self.read(run["id"])["status"], self.refunded()), ("waiting", []))
        self.assertEqual(self.decide(run, "approve")["output"], "Order 1001 was refunded.")
        self.assertEqual(self.refunded(), [1001])

    def test_a_denied_refund_is_not_made(self):
        run = self.decide(self.ask(call(refund, order=1001)), "deny")
        self.assertEqual((run["status"], self.refunded()), ("completed", []))

    def test_another_customers_order_is_not_refunded_even_if_approved(self):
        run = self.decide(self.ask(call(refund, order=2001)), "approve")
        self.assertIn("not one of this customer's", run["output"])
        self.assertEqual(self.refunded(), [])
