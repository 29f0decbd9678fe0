SCRIPT = """
from pathlib import Path

from asgiref.sync import async_to_sync
from django.contrib.auth.models import User
from django.core.management import call_command
from django.db import connection, transaction

from perdure import Agent, Storage
from perdure.django import host
from perdure.knowledge import Knowledge, Memory
from perdure.testing import ScriptedModel, call
from tests.knowledge.fakes import Words

call_command("migrate", verbosity=0)
if connection.vendor == "postgresql":  # from here on, as a role that may not create tables
    role = f"app_of_{connection.settings_dict['NAME']}"
    connection.cursor().execute(f"CREATE ROLE {role}; GRANT ALL ON ALL TABLES IN SCHEMA public TO {role}")
    connection.cursor().execute("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    connection.close()
    connection.settings_dict["OPTIONS"]["assume_role"] = role
knowledge = Knowledge(embedder=Words())
async_to_sync(knowledge.add)("a red kettle, 100% steel", source="kept")
with transaction.atomic():
    async_to_sync(knowledge.add)("a blue kettle", source="undone")
    assert len(async_to_sync(knowledge.search)("kettle")) == 2
    assert [hit.source for hit in async_to_sync(knowledge.search)("kettle", filter={"source": "kept"})] == ["kept"]
    transaction.set_rollback(True)

model = ScriptedModel(call("search_documents", query="kettle"), "Red.")
runtime = host.new_runtime(own_runs_only=True)
extracted = {"facts": [{"key": "drink", "text": "Likes tea.", "confidence": 1}], "forget": []}
memory = Memory(model=ScriptedModel(extracted), embedder=Words())
finder, ada = Agent("finder", model=model, tools=[knowledge], memory=memory), User.objects.create(username="ada")
runtime.programs |= {program.name: program for program in (finder.program, *finder.related())}
with runtime:
    runtime.submit_sync("finder", "Which, for tea?", user=str(ada.pk)).result_sync()
print(model.requests[1].messages[-1].results[0].text)

facts = async_to_sync(memory.of(Storage(user=str(ada.pk))).list)
assert [fact.text for fact in facts()] == ["Likes tea."]
ada.delete()
assert facts() == []

call_command("flush", interactive=False, inhibit_post_migrate=True, reset_sequences=False)
assert async_to_sync(knowledge.search)("kettle") == []
Path("notes").mkdir()
Path("notes/a.md").write_text("a green kettle")
async_to_sync(knowledge.index)("notes")
assert async_to_sync(knowledge.sources)() == ["notes/a.md"]
"""


def test_documents_and_memories_are_in_djangos_database_and_go_with_its_rollbacks_users_and_flush(any_project):
    passages = any_project.script(SCRIPT)
    assert "a red kettle, 100% steel" in passages and "blue" not in passages
    assert not (any_project.folder / ".perdure").exists()
