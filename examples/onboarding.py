"""A workflow, which needs no model. Kill it while it sleeps and start it again: no second account is made.

python examples/onboarding.py
"""

from perdure import Context, Runtime, workflow


def create_account(email: str) -> int:
    print(f"Creating an account for {email}.")
    return 42


def send_welcome(account: int) -> None:
    print(f"Welcoming account {account}.")


@workflow
async def onboard(ctx: Context, email: str) -> int:
    account = await ctx.step("create", create_account, email)
    await ctx.sleep(3)  # it could be three days: a run that waits holds no worker
    await ctx.step("welcome", send_welcome, account, once=True)
    return account


if __name__ == "__main__":
    with Runtime([onboard]) as runtime:
        # The same key gives the same run, however often this file is started.
        run = runtime.submit_sync(onboard, "ada@example.com", idempotency_key="onboard-ada")
        print(f"Account {run.result_sync().output} is ready.")
