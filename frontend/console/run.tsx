// One run: its figures, what can be done to it, and its timeline beside the chosen step.

import { useEffect, useRef, useState } from "preact/hooks";
import { type Query, type Session, client, link, runPath, setQuery } from "./data";
import { Detail, useEvent } from "./detail";
import { count, dated, dollars, duration, jsonOrText, moment, secondsOf, text } from "./format";
import { Request } from "./inbox";
import { Alert, Badge, Choice, Field, Figures, Filter, Heading, Loaded, ModelField, RunLink, useAction } from "./parts";
import { type Chosen, type Run, type Step, Timeline, gistOf, isRoutine, titleOf, useRun } from "./timeline";

const VIEWS: Record<string, [string, (step: Step) => boolean]> = {
  "": ["Steps", (step) => !isRoutine(step)],
  problems: ["Problems", (step) => !!step.bad],
  models: ["Model calls", (step) => /^(model|child)\./.test(step.type)],
  all: ["All events", () => true],
};

function Fork({ run, step, models, close }: Chosen & { models: string[]; close: () => void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => dialog.current!.showModal(), []);
  const isInput = step.seq === 1;
  const isSaid = isInput || step.type === "message.received";
  const event = useEvent(run.id, isSaid ? step.seq : undefined).data;
  const said = event?.data.input ?? event?.data.message;
  const before = said == null ? "" : run.converses ? text(said) : JSON.stringify(said, null, 2);
  const { busy, alert, submit } = useAction();

  async function fork({ typed, model }: Record<string, string>) {
    const value = !typed ? null : run.converses && typeof said !== "object" ? typed : jsonOrText(typed);
    // What was not edited is inherited rather than sent, since the page has no file's bytes.
    const edit = isInput ? { input: value } : { at: step.seq - 1, message: value };
    const body = isSaid && typed === before ? { at: step.seq } : edit;
    const { id } = await client.request<Run>("POST", `${runPath(run.id)}/fork`, { ...body, model: model || null });
    location.hash = link("/compare", { a: run.id, b: id });
  }

  return (
    <dialog ref={dialog} aria-labelledby="fork" onClose={close}>
      <form class="stack" onSubmit={submit(fork)}>
        <h2 id="fork">Fork from “{titleOf(step)}”</h2>
        <p class="note">
          A new run keeps the rounds that were finished before this step, and does the rest again. Its tools really run.
        </p>
        <Field label={isInput ? "Input" : isSaid ? "Message" : "A message to add (optional)"}>
          <textarea key={before} name="typed" rows={5} defaultValue={before} required={isSaid && !!before} />
        </Field>
        {run.converses && <ModelField models={models} />}
        {alert}
        <div class="row end">
          <button type="button" onClick={close}>
            Close
          </button>
          <button class="primary" disabled={busy || (isSaid && !event)}>
            Fork and compare
          </button>
        </div>
      </form>
    </dialog>
  );
}

function Kin({ run }: { run: Run }) {
  const kin = {
    "child of": run.parent,
    "fork of": run.fork_of,
    "retry of": run.retry_of,
    "retried by": run.retried_by,
  };
  const { user, tenant, conversation } = run;
  return (
    <span class="row kin">
      <Badge of={run.status} />
      <span class="mono">{run.id}</span>
      <span>{dated(moment(run.created_at))}</span>
      {tenant && <a href={link("/runs", { tenant })}>tenant {tenant}</a>}
      {user && <a href={link("/runs", { user, tenant })}>user {user}</a>}
      {conversation && <a href={link("/runs", { conversation, user, tenant })}>conversation</a>}
      {Object.entries(kin).map(
        ([relation, id]) =>
          id && (
            <span>
              {relation} <RunLink id={id} />
            </span>
          ),
      )}
    </span>
  );
}

function Shown({ run, session, query }: { run: Run; session: Session; query: Query }) {
  const [inChild, setInChild] = useState<Chosen>();
  const [forking, setForking] = useState<Chosen>();
  const { busy, alert, perform } = useAction();
  const step =
    run.steps.find(({ seq }) => `${seq}` === query.step) ??
    (run.error && run.steps.at(-1)) ??
    run.steps.find(({ type }) => type.startsWith("model.")) ??
    run.steps[0];
  const chosen = inChild ?? { run, step };
  function choose(chosen: Chosen) {
    setInChild(chosen.run.id === run.id ? undefined : chosen);
    if (chosen.run.id === run.id) setQuery({ step: `${chosen.step.seq}` });
  }
  const [, isInView] = VIEWS[query.view ?? ""] ?? VIEWS[""];
  const sought = query.find?.toLowerCase();
  const keep = (step: Step) =>
    isInView(step) && (!sought || `${titleOf(step)} ${gistOf(step)}`.toLowerCase().includes(sought));

  const act = (label: string) => (
    <button
      disabled={busy}
      onClick={() =>
        perform(async () => {
          const { id } = await client.request<Run>("POST", `${runPath(run.id)}/${label.toLowerCase()}`);
          if (id !== run.id) location.hash = link(runPath(id));
        })
      }
    >
      {label}
    </button>
  );
  const origin = run.fork_of ?? run.retry_of;
  const tally = (kind: RegExp) => count(run.steps.filter(({ type }) => kind.test(type)).length);
  const { input_tokens, output_tokens, cost } = run.usage;
  return (
    <>
      <Heading title={run.agent} note={<Kin run={run} />}>
        {origin && (
          <a class="button" href={link("/compare", { a: origin, b: run.id })}>
            Compare with the original
          </a>
        )}
        {!run.ended_at && act(run.status === "paused" ? "Resume" : "Pause")}
        {!run.ended_at && act("Cancel")}
        {run.ended_at && run.status !== "completed" && !run.parent && !run.retried_by && act("Retry")}
        <button onClick={() => setForking({ run, step: run.steps[0] })}>Fork</button>
      </Heading>
      {alert}
      {run.error && <Alert>{[run.error.code, run.error.message?.slice(0, 500)].filter(Boolean).join(": ")}</Alert>}
      <Figures
        of={[
          ["Took", duration(secondsOf(run))],
          ["Tokens", count(input_tokens + output_tokens), `${count(input_tokens)} in, ${count(output_tokens)} out`],
          ["Cost", dollars(cost)],
          ["Model replies", tally(/^model\.completed/), tally(/^child/) !== "0" && "not counting children"],
          ["Tool calls and steps", tally(/^(tool|step)/)],
          ...run.ratings.map(({ by, score, comment }): [string, string, string | null] => [
            `Rated by ${by}`,
            score > 0 ? "Good" : "Bad",
            comment,
          ]),
        ]}
      />
      {run.pending.map((pending) => (
        <Request key={pending.id} request={pending} />
      ))}
      <div class="split">
        <section class="card" aria-label="Timeline">
          <div class="row filters">
            <Filter label="Find a step" name="find" query={query} />
            <Choice
              label="Show"
              name="view"
              query={query}
              options={Object.entries(VIEWS).map(([name, [label]]) => [name, label])}
            />
            <Choice
              label="Order"
              name="order"
              query={query}
              options={[
                ["", "Oldest first"],
                ["newest", "Newest first"],
              ]}
            />
          </div>
          <Timeline run={run} keep={keep} isReversed={!!query.order} chosen={chosen} choose={choose} />
        </section>
        <Detail key={`${chosen.run.id} ${chosen.step.seq}`} {...chosen}>
          <button onClick={() => setForking(chosen)}>Fork from here</button>
        </Detail>
      </div>
      {forking && <Fork {...forking} models={session.models} close={() => setForking(undefined)} />}
    </>
  );
}

export function RunPage({ id, ...props }: { id: string; session: Session; query: Query }) {
  const live = useRun(id);
  return (
    <>
      {!live.data && <Heading title="Run" />}
      <Loaded live={live}>{(run) => <Shown run={run} {...props} />}</Loaded>
    </>
  );
}
