// Markdown that is still arriving, as marked's tokens. A call parses a bounded amount however long the text is,
// because what can no longer change is settled and never parsed again.

import { Lexer, type Links, type Token, type Tokenizer, type Tokens } from "marked";
import { definitionsIn, Faithful, hideTabs } from "./faithful";

const WINDOW_CHARS = 4000;
/** Short lines cost far more than their characters: each becomes two nodes of the page. */
const WINDOW_LINES = /^(.*\n){250}/;
/** For one quotation or list item, which cannot be parsed in pieces. Past this it is broken in two. */
const WIDEST_CHARS = 16_000;
/** For the same, of lines that are not code. */
const MOST_LINES = 450;
const UNDERLINED = /^(.*\n){1,20} {0,3}(=+|-+) *(\n|$)/;
const MOST_WASTED_CHARS = 60_000;

export class Blocks {
  private source = "";
  private settled: Token[] = [];
  /** While a block is settled only in part, what makes the rest parse as more of it, such as a table's header. */
  private head: string | undefined;
  private definitions = "";
  private growing: Token | undefined;
  private links: Links = {};

  /** If it `isBehind`, another call has more. Links of the form `[text][name]` work once the text `isWhole`. */
  read(given: string, isWhole: boolean): { blocks: Token[]; isBehind: boolean } {
    const text = hideTabs(given.replace(/\r\n?/g, "\n"));
    const definitions = isWhole ? definitionsIn(text) : "";
    if (definitions !== this.definitions || text.slice(0, this.source.length) !== this.source) {
      [this.source, this.settled, this.head, this.definitions] = ["", [], undefined, definitions];
      this.growing = undefined;
      this.links = new Lexer({ gfm: true }).lex(definitions).links;
    }
    const rest = text.slice(this.source.length);
    const first = WINDOW_LINES.exec(rest.slice(0, WINDOW_CHARS))?.[0].length ?? WINDOW_CHARS;
    for (let width = first; ; width *= 2) {
      const isFull = rest.length > width;
      const window = (this.head ?? "") + (isFull ? upToABreak(rest.slice(0, width)) : rest);
      const { tokens, starts } = this.lex(window);
      // The next line can still change the last block, and join it to the one before.
      const count = tokens.length - (isFull ? 1 : 2);
      if (count > 0 && starts[count] > 0) {
        this.settle(window.slice(0, starts[count]), tokens.slice(0, count));
        return { blocks: isFull ? this.settled : this.with(tokens.slice(count)), isBehind: isFull };
      }
      if (!isFull) return { blocks: this.with(tokens), isBehind: false };
      const [end, head] = tokens.length === 1 ? cutOf(window, tokens[0], starts[0]) : [0];
      if (end > (this.head?.length ?? 0)) {
        this.settle(window.slice(0, end), this.lex(window.slice(0, end)).tokens, head);
      } else if (mayWiden(window, width, tokens[0])) {
        continue;
      } else {
        this.settle(window, tokens);
      }
      return { blocks: this.settled, isBehind: true };
    }
  }

  /** A growing table's rows and a list's items stay the same objects, so that they are not drawn again. */
  private lex(window: string): { tokens: Token[]; starts: number[] } {
    const found = lex(window, this.links);
    const [last, now]: (Tokens.Generic | undefined)[] = [this.growing, found.tokens.at(-1)];
    const field = now?.type === "table" ? "rows" : "items";
    if (last?.[field] && now?.[field] && now.raw.startsWith(last.raw))
      Object.assign(now[field], last[field].slice(0, -2));
    this.growing = now;
    return found;
  }

  private settle(window: string, tokens: Token[], head?: string): void {
    this.source += window.slice(this.head?.length);
    this.settled = this.with(tokens);
    this.head = head;
  }

  private with(tokens: Token[]): Token[] {
    const whole = this.head !== undefined && tokens[0] && joined(this.settled.at(-1)!, tokens[0]);
    return whole ? [...this.settled.slice(0, -1), whole, ...tokens.slice(1)] : [...this.settled, ...tokens];
  }
}

/** A mark that nothing closes makes marked search all the rest, so thousands of them would freeze the page. */
function impatient(links: Links): Tokenizer {
  const tokenizer = Object.assign(new Faithful(), { links });
  const lheading = tokenizer.lheading.bind(tokenizer);
  // At each line of a list item, it would search all the other lines for a heading's underline.
  tokenizer.lheading = (text) => (UNDERLINED.test(text) ? lheading(text) : undefined);
  let wasted = 0;
  for (const name of ["emStrong", "del"] as const) {
    const search = tokenizer[name].bind(tokenizer);
    tokenizer[name] = (text, masked, previous): any => {
      const found = wasted < MOST_WASTED_CHARS ? search(text, masked, previous) : undefined;
      const isInAWord = text[0] === "_" && /[\p{L}\p{N}]/u.test(previous ?? ""); // which costs no search
      if (!found && !isInAWord && (name === "del" ? /^~~+\S/ : /^[*_]+\S/).test(text)) wasted += text.length;
      return found;
    };
  }
  return tokenizer;
}

function lex(window: string, known: Links): { tokens: Token[]; starts: number[] } {
  const lexer = new Lexer({ gfm: true, breaks: true, tokenizer: impatient(known) });
  Object.assign(lexer.tokens.links, known);
  let tokens: Token[];
  try {
    tokens = lexer.lex(window).filter((token) => token.type !== "space" && token.type !== "def");
  } catch {
    tokens = [{ type: "html", raw: window, text: window, block: true }]; // it was nested too deeply
  }
  let end = 0;
  const starts = tokens.map(({ raw }) => {
    const start = end < 0 ? -1 : window.indexOf(raw.trimEnd(), end);
    end = start < 0 ? -1 : start + raw.trimEnd().length;
    return start;
  });
  return { tokens, starts };
}

function mayWiden(window: string, width: number, token?: Token): boolean {
  const lines = window.replace(/```.*?(```|$)/gs, "").split("\n").length;
  return width < WIDEST_CHARS && lines < MOST_LINES && /^(list|blockquote|table|code)$/.test(token?.type ?? "");
}

function upToABreak(text: string): string {
  const whole = text.replace(/[\ud800-\udbff]$/, "");
  return whole.slice(0, whole.lastIndexOf("\n") + 1 || whole.lastIndexOf(" ") + 1 || undefined);
}

/** Where a block that fills the window can be cut, and the head for its rest. */
function cutOf(window: string, token: Token, start: number): [end: number, head?: string] {
  const lines = window.slice(start).split("\n");
  const lastLine = window.trimEnd().lastIndexOf("\n") + 1;
  const head = (count: number) => `${lines.slice(0, count).join("\n")}\n`;
  if (token.type === "table") return [lastLine > start + head(2).length ? lastLine : 0, head(2)];
  if (token.type === "code" && !token.codeBlockStyle)
    return [lastLine > start + head(1).length ? lastLine : 0, head(1)];
  if (token.type === "list" && token.items.length > 1)
    return [window.lastIndexOf(token.items.at(-1).raw.trimEnd()), ""];
  if (token.type === "paragraph") {
    // Marks seldom span two lines or sentences. The head is a space of no width, so that the rest begins no block.
    if (window.endsWith("\n")) return [lastLine > start ? lastLine : 0, "\u200b"];
    const text = window.trimEnd();
    return [text.lastIndexOf(". ") + 1 || text.lastIndexOf(" "), "\u200b"];
  }
  return [0];
}

/** The pieces of a block of code, which a page can lay out one by one. */
export function piecesOf(code: Token): string[] {
  return (code as Tokens.Generic).pieces ?? [(code as Tokens.Code).text.replaceAll("\v", "\t")];
}

/** A table or a paragraph stays in pieces, since a browser lays out all of one again whenever it grows. */
function joined(first: Tokens.Generic, rest: Tokens.Generic): Token | undefined {
  if (first.type !== rest.type) return undefined;
  if (first.type === "code") return { ...first, pieces: [...piecesOf(first), ...piecesOf(rest)] };
  return first.type === "list" ? { ...first, items: [...first.items, ...rest.items] } : undefined;
}
