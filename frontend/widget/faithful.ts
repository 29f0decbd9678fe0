// Where Markdown's rules would drop characters that a model meant to be read, marked is made to keep them.

import { type Links, Tokenizer } from "marked";

const DEFINITIONS = /^ {0,3}(\[[^\]\n]{1,200}\]): *\S*([/:#]|\.\w).*/gm;
const MOST_DEFINITIONS = 200;
/** With the character before: `2*3`, `x**2`, `*.py`, a folder's wildcard, `__init__.py`. ASCII, so as to spare CJK. */
const NO_EMPHASIS = /^([a-z\d)]\*([a-z\d(]|\*\d)|[^*]\*\.\w|\/\*+\/|.\*\*\/\*|.__[a-z]+__(\.\w|\())/is;
const FENCED = /^((?:[ \t>]|[-*+] |\d+[.)] )*)(`{3,}|~{3,})[^`~\n]*\n[^]*?(^[ \t>]*\2|(?![^]))/gm;

/** The lines that give an address to a name which the text uses outside code. */
export function definitionsIn(text: string): string {
  const rest = text.replace(DEFINITIONS, "").toLowerCase();
  const used = new Set(rest.match(/`+[^`]*`+|\[[^[\]]*\]/g));
  const lines = [...text.matchAll(DEFINITIONS)].flatMap(([line, name]) => (used.has(name.toLowerCase()) ? line : []));
  return lines.slice(0, MOST_DEFINITIONS).join("\n\n");
}

/** In a list, marked turns the tabs that indent code into spaces. They pass it as vertical tabs. */
export function hideTabs(text: string): string {
  if (!text.includes("\t")) return text;
  return text.replace(FENCED, (block, { length }) =>
    block.replace(/^[ \t>]+/gm, (start) => start.slice(0, length) + start.slice(length).replaceAll("\t", "\v")),
  );
}

const cellsOf = (row: string) => row.replace(/^\s*\||(?<!\\)\|\s*$/g, "").split(/(?<!\\)\|/);

/** In a row with too many cells, a pipe in code parts none, and what is still left over joins the last. */
function fitted(row: string, columns: number): string {
  if (cellsOf(row).length <= columns) return row;
  const cells = cellsOf(row.replace(/`[^`]*`/g, (code) => code.replace(/\\?\|/g, "\\|")));
  return `|${[...cells.splice(0, columns - 1), cells.join("\\|")].join("|")}|`;
}

export class Faithful extends Tokenizer {
  links: Links = {};

  /** Any other stays text, and so does a list of numbered sources. */
  def(text: string) {
    const found = super.def(text);
    return found && /\D/.test(found.tag) && this.links[found.tag]?.href === found.href ? found : undefined;
  }

  /** `[1][2]` is two sources. */
  reflink(text: string, links: Links) {
    return super.reflink(/^\[\d+\](?=\[\d+\])/.exec(text)?.[0] ?? text, links);
  }

  table(text: string) {
    const [raw, , rule, rows] = this.rules.block.table.exec(text) ?? [];
    if (!raw || !rows) return super.table(text);
    const fit = rows.replace(/.+/g, (row) => fitted(row, cellsOf(rule).length));
    const found = super.table(raw.slice(0, raw.lastIndexOf(rows)) + fit);
    return found && { ...found, raw: raw.trimEnd() };
  }

  del(text: string, masked: string, previous?: string) {
    return text.startsWith("~~") ? super.del(text, masked, previous) : undefined;
  }

  emStrong(text: string, masked: string, previous?: string): any {
    const raw = NO_EMPHASIS.test((previous || " ") + text.slice(0, 40)) && /^[*_]+/.exec(text)?.[0];
    return raw ? { type: "text", raw, text: raw } : super.emStrong(text, masked, previous);
  }

  /** No backslash of a path such as `C:\a\.b` is an escape. */
  inlineText(text: string) {
    const found = super.inlineText(text)!;
    const path = /\b[A-Z]:$/.test(found.raw) && /^\\[\w.][^\s*`<]*/.exec(text.slice(found.raw.length))?.[0];
    return path ? { ...found, raw: found.raw + path, text: found.text + path } : found;
  }
}
