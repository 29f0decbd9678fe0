const [messages, status, form, orders] = ["messages", "status", "ask", "orders"].map((id) => document.getElementById(id));
const csrf = document.querySelector("[name=csrfmiddlewaretoken]").value;
const conversation = "support"; // an id belongs to its user, so every customer can use the same one

function say(role, text) {
  return messages.appendChild(Object.assign(document.createElement("p"), { className: role, textContent: text }));
}

function busy(text) {
  status.textContent = text;
  form.querySelector("button").disabled = Boolean(text);
}

async function refreshOrders() {
  const page = new DOMParser().parseFromString(await (await fetch("/")).text(), "text/html");
  orders.replaceChildren(...page.getElementById("orders").children);
}

// An EventSource resumes by itself, so this outlasts a restart of the server.
function follow(run) {
  const stream = new EventSource(`/ai/runs/${run}/events`);
  let reply;
  busy("Working…");
  stream.onerror = () => {
    if (stream.readyState === EventSource.CLOSED) busy("The stream was refused. Reload the page.");
  };
  stream.onmessage = (message) => {
    const { type, data } = JSON.parse(message.data);
    if (type === "run.queued") {
      say("user", data.input);
      reply = say("assistant", "");
    }
    if (type === "text.delta") reply.textContent += data.text;
    if (type === "text.reset") reply.textContent = "";
    if (type === "model.completed") {
      reply.textContent = data.message.parts.map((part) => part.text).join("");
      reply = say("assistant", "");
    }
    if (type === "approval.requested") busy("Waiting for staff to approve this…");
    if (type === "approval.decided") busy("Working…");
    if (type === "run.failed") say("assistant", data.error.message);
    if (["run.completed", "run.failed", "run.cancelled"].includes(type)) {
      stream.close();
      busy("");
      refreshOrders();
    }
  };
}

form.onsubmit = async (event) => {
  event.preventDefault();
  busy("Sending…");
  try {
    const response = await fetch("/ai/runs", {
      method: "POST",
      headers: { "Content-Type": "application/json", "X-CSRFToken": csrf },
      body: JSON.stringify({ agent: "support", input: form.message.value, conversation }),
    });
    const body = await response.json();
    if (!response.ok) throw new Error(body.detail);
    form.reset();
    follow(body.id);
  } catch (error) {
    busy("");
    status.textContent = error.message;
  }
};

const earlier = await fetch(`/ai/conversations/${conversation}`);
if (earlier.ok) {
  const { messages: said, active_run } = await earlier.json();
  for (const { role, content, run } of said) if (run !== active_run) say(role, content);
  if (active_run) follow(active_run);
}
