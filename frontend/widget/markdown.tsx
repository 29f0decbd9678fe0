// A model's Markdown as elements. No string is ever parsed as HTML, so its words cannot become script, and no
// address in them is fetched unless a person clicks or the site has allowed it.

import type { MarkedToken, Token, Tokens } from "marked";
import { type ComponentChildren, createContext, h } from "preact";
import { useContext, useEffect, useRef, useState } from "preact/hooks";
import { answerOf, type Citation, type Turn } from "../client/turns";
import { Blocks, piecesOf } from "./blocks";
import { Icon, IconButton } from "./icons";

export const MarkdownSettings = createContext({
  texts: { copy: "Copy", copied: "Copied", showImage: "Show the image from {host}", done: "Done", todo: "To do" },
  /** The beginnings of the addresses whose images load at once. */
  images: [] as string[],
});
export const Citations = createContext<Citation[]>([]);

export function Markdown({ text, isLive = false }: { text: string; isLive?: boolean }) {
  const [reader] = useState(() => new Blocks());
  const [, setPasses] = useState(0);
  const { blocks, isBehind } = reader.read(text, !isLive);
  // While a changed text is read again, the old one's end stays, or the page would shrink under its reader.
  const shown = useRef(blocks);
  shown.current = isBehind ? [...blocks, ...shown.current.slice(blocks.length)] : blocks;
  useEffect(() => {
    if (isBehind) setPasses((passes) => passes + 1);
  });
  return (
    <div class="markdown" aria-busy={isBehind || undefined}>
      {drawAll(shown.current)}
    </div>
  );
}

export function CopyButton({ text }: { text: () => string }) {
  const { texts } = useContext(MarkdownSettings);
  const [isCopied, setCopied] = useState(false);
  async function copy() {
    await navigator.clipboard.writeText(text());
    setCopied(true);
    setTimeout(() => setCopied(false), 1500);
  }
  // A page that is not secure has no clipboard.
  return navigator.clipboard ? (
    <IconButton icon={isCopied ? "check" : "copy"} label={isCopied ? texts.copied : texts.copy} onClick={copy} />
  ) : null;
}

export function Link({ href, children }: { href: string; children: ComponentChildren }) {
  const url = parse(href);
  if (!url || !/^(https?|mailto|tel):$/.test(url.protocol)) return <>{children}</>;
  return (
    <a href={url.href} title={url.href} target="_blank" rel="noopener noreferrer nofollow">
      {children}
    </a>
  );
}

function parse(address: string): URL | undefined {
  try {
    return new URL(address, document.baseURI);
  } catch {
    return undefined;
  }
}

/** Preact skips an element that it has seen, so a settled block costs nothing while later ones stream. */
const drawn = new WeakMap<object, ComponentChildren>();

function once<Item extends object>(items: Item[], draw: (item: Item) => ComponentChildren): ComponentChildren[] {
  return items.map((item) => (drawn.has(item) ? drawn : drawn.set(item, draw(item))).get(item));
}

const MOST_DEPTH = 30;

/** Plain words and line breaks that follow each other are one node, so thousands of short lines stay cheap. */
function drawAll(tokens: Token[] = [], depth = 0): ComponentChildren[] {
  const nodes: ComponentChildren[] = [];
  for (const node of once(tokens as MarkedToken[], (token) =>
    depth > MOST_DEPTH ? token.raw : draw(token, depth + 1),
  ))
    nodes.push(typeof node === "string" && typeof nodes.at(-1) === "string" ? nodes.pop() + node : node);
  return nodes;
}

function draw(token: MarkedToken, depth: number): ComponentChildren {
  const inner = "tokens" in token && drawAll(token.tokens, depth);
  switch (token.type) {
    case "paragraph":
      return <p dir="auto">{inner}</p>;
    case "text":
      return inner ? <p>{inner}</p> : words(token.text);
    case "heading":
      // One level, under the chat's own title, since a model keeps to no outline.
      return (
        <h3 class={`level${token.depth}`} dir="auto">
          {inner}
        </h3>
      );
    case "strong":
    case "em":
    case "del":
      return h(token.type, null, inner);
    case "blockquote":
      return <blockquote dir="auto">{inner}</blockquote>;
    case "br":
      return "\n";
    case "hr":
      return <hr />;
    case "codespan":
      return <code dir="ltr">{token.text}</code>;
    case "code":
      return <Code token={token} />;
    case "link":
      if (/^\[\d+\]$/.test(token.raw)) return <Link href={decode(token.href)}>{token.raw}</Link>;
      return <Link href={token.raw.startsWith("[") ? decode(token.href) : token.href}>{inner}</Link>;
    case "image":
      return <RemoteImage key={token.href} address={decode(token.href)} description={decode(token.text)} />;
    case "list": {
      const items = once(token.items, (item) => (
        <li class={item.task ? "task" : undefined}>
          {item.task && <Tick isDone={item.checked} />}
          {drawAll(item.tokens, depth)}
        </li>
      ));
      return token.ordered ? (
        <ol start={Number(token.start)} dir="auto">
          {items}
        </ol>
      ) : (
        <ul dir="auto">{items}</ul>
      );
    }
    case "table": {
      const cells = (row: Tokens.TableCell[]) =>
        row.map((cell) =>
          h(cell.header && cell.text ? "th" : "td", { class: cell.align ?? undefined }, drawAll(cell.tokens, depth)),
        );
      return (
        <div class="table" tabIndex={0}>
          <table dir="auto">
            <thead>
              <tr>{cells(token.header)}</tr>
            </thead>
            <tbody>
              {once(token.rows, (row) => (
                <tr>{cells(row)}</tr>
              ))}
            </tbody>
          </table>
        </div>
      );
    }
    case "html":
      if (/^<br ?\/?>$/i.test(token.text)) return <br />; // the only way to break a line in a table
      return token.block ? <p class="plain">{token.text.trim()}</p> : token.text;
    case "escape":
      return token.text;
    default:
      return null;
  }
}

/** The text with each citation's marker replaced, by default with what `Markdown` draws as its number. */
export function marked(text: string, citations: Citation[], mark = (number: number) => `⟦${number}⟧`): string {
  return citations.reduce(
    (text, { marker }, index) => (marker ? text.replaceAll(marker, mark(index + 1)) : text),
    text,
  );
}

function words(text: string): ComponentChildren {
  const pieces = decode(text).split(/⟦(\d+)⟧/);
  return pieces.length > 1 ? pieces.map((piece, index) => (index % 2 ? <Mark number={piece} /> : piece)) : pieces[0];
}

function Mark({ number }: { number: string }) {
  const citation = useContext(Citations)[Number(number) - 1];
  if (!citation) return `⟦${number}⟧`;
  return (
    <span
      class={`mark ${citation.verified === false ? "problem" : ""}`}
      title={`${citation.source} ${citation.locator}`}
    >
      {number}
    </span>
  );
}

const NAMES = "amp lt gt quot apos nbsp copy reg trade mdash ndash hellip times deg euro pound larr rarr".split(" ");
const CHARACTERS = "&<>\"'\u00a0©®™—–…×°€£←→";

function decode(text: string): string {
  return text.replace(/&(?:#(\d{1,6}|x[\da-f]{1,5})|(\w{2,6}));/gi, (entity, number, name) =>
    number ? String.fromCodePoint(Number(`0${number}`)) : (CHARACTERS[NAMES.indexOf(name)] ?? entity),
  );
}

function Tick({ isDone }: { isDone?: boolean }) {
  const { texts } = useContext(MarkdownSettings);
  return <input type="checkbox" disabled checked={isDone} aria-label={isDone ? texts.done : texts.todo} />;
}

function Code({ token }: { token: Tokens.Code }) {
  const pieces = piecesOf(token);
  return (
    <div class="code" dir="ltr">
      <div class="bar">
        <span>{token.lang?.split(/\s/)[0]}</span>
        <CopyButton text={() => pieces.join("\n")} />
      </div>
      <pre tabIndex={0}>
        {pieces.map((piece) => (
          <code>{`${piece}\n`}</code>
        ))}
      </pre>
    </div>
  );
}

function isUnder(url: URL, allowed: string): boolean {
  const base = parse(allowed);
  // An encoded slash could lead out of the folder on a server that decodes it.
  return url.origin === base?.origin && url.pathname.startsWith(base.pathname) && !/%2f|%5c/i.test(url.pathname);
}

function RemoteImage({ address, description }: { address: string; description: string }) {
  const { texts, images } = useContext(MarkdownSettings);
  const [state, setState] = useState<"held" | "wanted" | "broken">("held");
  const url = parse(address);
  const isInline = url?.protocol === "data:";
  if (!url || !(isInline || /^https?:$/.test(url.protocol))) return <>{description}</>;
  if (state === "broken") return <Link href={address}>{description || url.host}</Link>;
  if (state === "wanted" || isInline || images.some((allowed) => isUnder(url, allowed))) {
    return <img src={url.href} alt={description} referrerpolicy="no-referrer" onError={() => setState("broken")} />;
  }
  return (
    <button type="button" class="chip" title={url.href} onClick={() => setState("wanted")}>
      <Icon name="image" />
      <span>{texts.showImage.replace("{host}", url.host)}</span>
    </button>
  );
}

const SPOKEN_CHARS = 5000;

/** The start of an answer as it would be read aloud: with no marks, addresses or blocks of code. */
export function plainWords(turn: Turn): string {
  const spoken = (token: Tokens.Generic): string => {
    if (token.type === "table")
      return [token.header, ...token.rows].map((row) => `${row.map(spoken).join(", ")}\n`).join("");
    if (token.type === "code" || token.type === "br") return "\n";
    const inner = token.items ?? token.tokens;
    const end = ["paragraph", "heading", "list_item"].includes(token.type) ? "\n" : "";
    return (inner ? inner.map(spoken).join("") : decode(token.text ?? "")) + end;
  };
  const [reader, start] = [new Blocks(), marked(answerOf(turn), turn.citations, () => "").slice(0, SPOKEN_CHARS)];
  let read;
  do read = reader.read(start, true);
  while (read.isBehind);
  return read.blocks.map(spoken).join("").trim();
}
