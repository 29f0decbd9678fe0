// Runs one turn of the real AG-UI client for each line of input, and prints its events and then its messages.
const { createInterface } = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const print = (value) => process.stdout.write(`${JSON.stringify(value)}\n`);
// The client warns of what it strips from events or repairs in them.
console.warn = (...words) => print({ type: "WARNING", text: words.join(" ") });
console.error = () => {};

(async () => {
  for await (const line of createInterface({ input: process.stdin })) {
    const { config, interrupts, parameters } = JSON.parse(line);
    const agent = new HttpAgent(config);
    agent.pendingInterrupts = interrupts;
    let error = null;
    await agent.runAgent(parameters, { onEvent: ({ event }) => void print(event) }).catch((why) => (error = `${why}`));
    print({ messages: agent.messages, interrupts: agent.pendingInterrupts, error });
  }
})();
