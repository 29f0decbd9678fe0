// The frame of the console: signing in, the navigation, and which page an address means.

import { render } from "preact";
import { useEffect } from "preact/hooks";
import { Charts } from "./charts";
import { Compare } from "./compare";
import { type Session, client, link, useAddress, useLive } from "./data";
import { Eval, Evals } from "./evals";
import { Inbox } from "./inbox";
import { Agents, Queues, Schedules, Workers } from "./operations";
import { Alert, Field, Heading, Icon, type IconName, useAction } from "./parts";
import pageRules from "./pages.css";
import partRules from "./parts.css";
import { Playground } from "./playground";
import { RunPage } from "./run";
import { Runs } from "./runs";
import themeRules from "./theme.css";

const SECTIONS: Record<string, IconName[]> = {
  Observe: ["runs", "charts", "inbox"],
  Improve: ["playground", "evals"],
  Operate: ["agents", "schedules", "queues", "workers"],
};
const theme = document.documentElement.dataset;

function switchTheme() {
  theme.theme = theme.theme === "dark" ? "light" : "dark";
  localStorage.setItem("perdure theme", theme.theme);
}

const Brand = () => (
  <p class="brand">
    <Icon name="logo" /> Perdure
  </p>
);

function SignIn({ refusal }: { refusal?: string }) {
  const { busy, alert, submit } = useAction();
  return (
    <main class="gate">
      <form class="card stack" onSubmit={submit(({ key }) => client.request("POST", "/console/session", { key }))}>
        <Brand />
        <Heading
          title="Sign in"
          note="The console is for operators. On a site with its own login, log in there first."
        />
        <Field label="Operator's key">
          <input name="key" type="password" autocomplete="current-password" required autofocus />
        </Field>
        {alert || (refusal && <Alert>{refusal}</Alert>)}
        <button class="primary" disabled={busy}>
          Sign in
        </button>
      </form>
    </main>
  );
}

function Page({ session, page, id, query }: { session: Session } & ReturnType<typeof useAddress>) {
  const pages = {
    runs: id ? <RunPage id={id} session={session} query={query} /> : <Runs session={session} query={query} />,
    compare: <Compare query={query} />,
    charts: <Charts session={session} query={query} />,
    inbox: <Inbox query={query} />,
    playground: <Playground session={session} query={query} />,
    evals: id ? <Eval id={id} query={query} /> : <Evals query={query} />,
    agents: <Agents />,
    schedules: <Schedules />,
    queues: <Queues />,
    workers: <Workers />,
  };
  return Object.hasOwn(pages, page) ? pages[page as keyof typeof pages] : <Heading title="There is no such page" />;
}

function Console() {
  const address = useAddress();
  const { data: session, error } = useLive<Session>("/console/session", 5);
  const { perform } = useAction();
  const place = `${address.page}/${address.id}`;
  useEffect(() => scrollTo(0, 0), [place, address.query.cursor]);
  // A visitor with a chat session is refused as an end user, which is no news to them.
  const expected = error?.status === 401 || error?.code === "forbidden";
  if (!session) return error ? <SignIn refusal={expected ? undefined : error.message} /> : null;
  const offered = (page: string) => !(session.tenant && ["workers", "evals"].includes(page));
  return (
    <div class="frame">
      <header>
        <Brand />
        <nav aria-label="Console">
          {Object.entries(SECTIONS).map(([section, pages]) => (
            <div>
              <p>{section}</p>
              {pages.filter(offered).map((page) => (
                <a href={link(`/${page}`)} aria-current={page === address.page ? "page" : undefined}>
                  <Icon name={page} />
                  {page[0].toUpperCase() + page.slice(1)}
                  {page === "inbox" && session.waiting > 0 && <b>{session.waiting > 99 ? "99+" : session.waiting}</b>}
                </a>
              ))}
            </div>
          ))}
        </nav>
        <div class="row account">
          <span class="clip">{[session.user, session.tenant].filter(Boolean).join(" · ")}</span>
          {session.signs_out && (
            <button class="quiet" onClick={() => perform(() => client.request("DELETE", "/console/session"))}>
              Sign out
            </button>
          )}
          <button class="quiet" aria-label="Switch between light and dark" onClick={switchTheme}>
            <Icon name="theme" />
          </button>
        </div>
      </header>
      <main>
        <Page key={place} session={session} {...address} />
      </main>
    </div>
  );
}

const sheet = new CSSStyleSheet();
sheet.replaceSync(themeRules + partRules + pageRules);
document.adoptedStyleSheets = [sheet];
theme.theme =
  localStorage.getItem("perdure theme") ?? (matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light");
render(<Console />, document.getElementById("console")!);
