// marked is published as one file, whose HTML renderer cannot be shaken out, and would add 3 kB to the widget's 40.
// Its source map has the lexer alone. tests/widget/blocks.mjs holds what is built from that to the published lexer.
// Releases after 18.0 are up to twice the size, which the widget has no room for.

import { readFileSync } from "node:fs";
import { basename, join } from "node:path";

const UNUSED_RULES = /^const (block|inline)Pedantic\b[^]*?^};|pedantic: \w+Pedantic,/gm;

export const lexerAlone = {
  name: "lexer-alone",
  setup(bundler) {
    const { sources, sourcesContent } = JSON.parse(
      readFileSync(join(import.meta.dirname, "node_modules/marked/lib/marked.esm.js.map")),
    );
    // The widget never uses the pedantic mode.
    const lean = (source) => source.replaceAll("this.options.pedantic", "false").replace(UNUSED_RULES, "");
    const files = new Map(sources.map((path, index) => [`./${basename(path)}`, lean(sourcesContent[index])]));
    files.set(
      "marked",
      'export { _Lexer as Lexer } from "./Lexer.ts"; export { _Tokenizer as Tokenizer } from "./Tokenizer.ts";',
    );
    const resolve = ({ path }) => ({ path, namespace: "marked" });
    bundler.onResolve({ filter: /^marked$/ }, resolve);
    bundler.onResolve({ filter: /./, namespace: "marked" }, resolve);
    bundler.onLoad({ filter: /./, namespace: "marked" }, ({ path }) => ({ contents: files.get(path), loader: "ts" }));
  },
};
