// Seeded documents, cut at random places. What `Blocks` makes of them must be what marked makes of the whole.

import assert from "node:assert/strict";
import { Lexer, Parser } from "../../frontend/node_modules/marked/lib/marked.esm.js";
import { build } from "../../frontend/node_modules/esbuild/lib/main.js";
import { lexerAlone } from "../../frontend/lexer-alone.mjs";

// With the lexer that the widget ships, which is not the published file.
const { outputFiles } = await build({
  entryPoints: [`${import.meta.dirname}/../../frontend/widget/blocks.ts`],
  bundle: true,
  minify: true,
  format: "esm",
  plugins: [lexerAlone],
  write: false,
});
const { Blocks, piecesOf } = await import(`data:text/javascript,${encodeURIComponent(outputFiles[0].text)}`);

let seed = 1;
const below = (limit) => (seed = (seed * 48271) % 2147483647) % limit;
const pick = (items) => items[below(items.length)];
const several = (most, make) => Array.from({ length: 1 + below(most) }, (_, index) => make(index));
const WORDS = ["tea", "**bold words**", "`a*b`", "[link](https://a.example)", "[named][n]", "2.", "é😀", "a_b", "#1"];
const words = () => `The ${several(6, () => pick(WORDS)).join(" ")} end`;
const size = () => (below(8) ? 3 : 400);
const KINDS = [
  () => several(size(), words).join(pick([". ", ".\n"])),
  () => `## ${words()}`,
  () => `${words()}\n===`,
  () =>
    several(size(), (index) => `${index + 1}. ${words()}${below(4) ? "" : `\n     - ${words()}`}`).join(
      pick(["\n", "\n\n"]),
    ),
  () => several(size(), () => `- ${words()}`).join("\n"),
  () => `- ${words()}\n  \`\`\`\n${several(size(), () => `  ${words()}`).join("\n")}\n  \`\`\``,
  () => `| a | b |\n|--|:-:|\n${several(size(), () => `| ${words()} | x |`).join("\n")}`,
  () => `\`\`\`js\nfirst\n${several(size(), () => pick([words(), "", "# no", "  - x"])).join("\n")}\nlast\n\`\`\``,
  () => several(size(), () => `> ${words()}`).join("\n"),
  () => "---",
];

/** Less what may differ: whether blank lines part a list's items, and the pieces of a long table or paragraph. */
function html(tokens) {
  const whole = tokens.map((token) => (token.type === "code" ? { ...token, text: piecesOf(token).join("\n") } : token));
  return Parser.parse(whole)
    .replace(/<pre>.*?<\/pre>/gs, (code) => encodeURIComponent(code))
    .replace(/<thead>.*?<\/thead>|<\/?(p|br|table|tbody)>|[\s\u200b]/gs, "");
}

function caughtUp(reader, text, isWhole) {
  for (let calls = 0; calls < 1000; calls++) {
    const { blocks, isBehind } = reader.read(text, isWhole);
    if (!isBehind) return blocks;
  }
  assert.fail("it never caught up");
}

for (let round = 0; round < Number(process.argv[2] ?? 15); round++) {
  const ending = pick(["\n", "\r\n"]);
  const body = several(12, () => pick(KINDS)()).join("\n\n");
  const text = `${body}${below(3) ? "" : "\n\n[last][n]\n\n[n]: https://n.example"}`.replaceAll("\n", ending);
  const reader = new Blocks();
  for (let end = 0; end < text.length; end += 1 + below(text.length > 2000 ? 1500 : 12)) {
    reader.read(text.slice(0, end), false);
  }
  const expected = html(new Lexer({ gfm: true, breaks: true }).lex(text)).trim();
  for (const [how, blocks] of Object.entries({ streamed: reader, reloaded: new Blocks() })) {
    const found = html(caughtUp(blocks, text, true)).trim();
    const at = [...Array(expected.length + 1).keys()].find((index) => found[index] !== expected[index]) ?? 0;
    const near = (text) => text.slice(Math.max(at - 150, 0), at + 150);
    assert.equal(near(found), near(expected), `${how} in round ${round}:\n${near(found)}\n\n${near(expected)}`);
  }
}

for (const hostile of [">".repeat(9000), "- ".repeat(5000), " ".repeat(9000), "\n".repeat(9000), "😀".repeat(9000)]) {
  caughtUp(new Blocks(), hostile, true);
}
// A list item of thousands of lines is broken before it can freeze a page, and no heading's underline is sought far.
assert(caughtUp(new Blocks(), `- a\n${"b\n".repeat(8000)}`, true).every((token) => token.raw.length <= 1100));
assert.equal(caughtUp(new Blocks(), `${"b\n".repeat(21)}---`, true)[0].type, "paragraph");
// A paragraph of many lines is cut between two of them, and a short line before a long one stays whole.
for (const text of ["**a b**\n".repeat(600), `\n\n**a b**\n${"c ".repeat(3000)}`]) {
  assert(!html(caughtUp(new Blocks(), text, true)).includes("*"));
}
// The search for closing marks is given up before it can freeze a page, so the last pair is left as text.
const [{ tokens }] = caughtUp(new Blocks(), `${"*a ".repeat(1000)}**b**`, true);
assert(tokens.every((token) => token.type === "text"));

/** The words, with the name of each element that is not a paragraph. */
function shown(token) {
  if (token.type === "table") return token.rows.map((row) => row.map(shown).join(" ¦ ")).join("\n");
  if (token.type === "code") return piecesOf(token).join("\n");
  const inner = (token.items ?? token.tokens)?.map(shown).join("") ?? token.text ?? "\n";
  return /^(em|strong|del|codespan)$/.test(token.type) || (token.type === "link" && token.raw[0] === "[")
    ? `${token.type}(${inner})`
    : inner;
}
const TABLE = "| a | b |\n|---|---|\n";
for (const [text, expected = text] of [
  ["[1]: https://example.com/a\n[2]: https://example.com/b"],
  ["[ERROR]: timeout\n[ERROR]: again\nSee [ERROR]"],
  ["- [name]: required", "[name]: required"],
  ["[a][n]\n\n[N]: /used\n[m]: /unused", "link(a)[m]: /unused"],
  ["`a[n]`\n\n[n]: /unused", "codespan(a[n])[n]: /unused"],
  ["[1][2]\n\n[1]: /a\n[2]: /b", "link(1)link(2)link(1): /a\nlink(2): /b"],
  ["5~10 or 20~30 min, HEAD~1..HEAD~3, H~2~O"],
  ["~~old~~ new", "del(old) new"],
  [`${TABLE}| \`x || y\` | z |\n| \`x \\| y\` | z |`, "codespan(x || y) ¦ z\ncodespan(x | y) ¦ z"],
  [`${TABLE}| x | y | z |\nx | y | z\n| \` | \` |\n\nEnd`, "x ¦ y | z\nx ¦ y | z\n` ¦ `End"],
  ["- a\n  ```make\n  all:\n  \tgo\n  \t\ton\n  ```", "aall:\n\tgo\n\t\ton"],
  ["1. ```\n   \tgo\n   ```\n\t- b", "\tgob"],
  ["- a\n\t- b\n\t\t```\n\t\t\tgo\n\t\t```", "ab\tgo"],
  ["```\n\tgo\n \ton", "\tgo\n \ton"],
  ["2*3*4, (a+b)*(c+d)*e, x**2 + y**2"],
  ["*.py, src/*.py and tests/*.py, or **/*.js, a/**/b and c/**/d"],
  ["__init__.py calls __main__() in C:\\Users\\me\\.ssh\\_x"],
  [
    "*a*/*b* __c__ **.env** **H**yper**T**ext a\\_b",
    "em(a)/em(b) strong(c) strong(.env) strong(H)yperstrong(T)ext a_b",
  ],
  ["这是**重点**和*强调*，用Python*很*好", "这是strong(重点)和em(强调)，用Pythonem(很)好"],
]) {
  const reader = new Blocks();
  for (let end = 0; end < text.length; end++) reader.read(text.slice(0, end), false);
  for (const blocks of [reader, new Blocks()]) assert.equal(caughtUp(blocks, text, true).map(shown).join(""), expected);
}
console.log("ok");
