// The conversation. It and the API key live in this tab's memory alone.

import { element, renderMarkdown } from "./markdown.js";

const UNAUTHORIZED = 401;
const FOLLOW_PIXELS = 40;

const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));
const conversation = [];
let underWay = null; // the AbortController of the reply that is arriving

// Keeps the end in view, unless the reader has scrolled away from it.
function following(change) {
  const { scrollHeight, scrollTop, clientHeight } = ui.messages;
  change();
  if (scrollHeight - scrollTop - clientHeight < FOLLOW_PIXELS) ui.messages.scrollTop = ui.messages.scrollHeight;
}

class Reply {
  node = ui.reply.content.firstElementChild.cloneNode(true);
  message = { role: "assistant", content: "", reasoning: "" };
  started = performance.now();

  add({ choices: [choice], usage }) {
    this.usage = usage ?? this.usage;
    if (!choice) return;
    this.lastToken = performance.now();
    this.firstToken ??= this.lastToken;
    this.finishReason = choice.finish_reason;
    this.message.content += choice.delta.content ?? "";
    this.message.reasoning += choice.delta.reasoning ?? "";
    this.frame ??= requestAnimationFrame(() => this.draw());
  }

  draw() {
    this.frame = null;
    following(() => {
      this.node.querySelector("details").hidden = !this.message.reasoning;
      this.node.querySelector(".reasoning").textContent = this.message.reasoning.trim();
      renderMarkdown(this.message.content, this.node.querySelector(".answer"));
    });
  }

  figures() {
    if (!this.usage) return ["stopped early"];
    const { completion_tokens: output, prompt_tokens: prompt, prompt_tokens_details: details } = this.usage;
    const seconds = (this.lastToken - this.firstToken) / 1000;
    return [
      `${output} tokens`,
      seconds > 0 && `${Math.round((output - 1) / seconds)} a second`,
      `first in ${Math.round(this.firstToken - this.started)} ms`,
      `${details?.cached_tokens ?? 0} of ${prompt} prompt tokens cached`,
      this.finishReason === "length" && "cut off at the length limit",
    ];
  }

  finish() {
    this.draw();
    following(() => this.node.querySelector("footer").append(this.figures().filter(Boolean).join(" · ")));
  }
}

async function post(messages, signal) {
  const key = ui.key.value.trim();
  const response = await fetch("v1/chat/completions", {
    method: "POST",
    headers: { "Content-Type": "application/json", ...(key && { Authorization: `Bearer ${key}` }) },
    body: JSON.stringify({
      messages,
      stream: true,
      stream_options: { include_usage: true },
      chat_template_kwargs: { enable_thinking: ui.think.checked },
    }),
    signal,
  });
  ui.key.hidden = response.status !== UNAUTHORIZED;
  if (response.ok) return response;
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `the server answered ${response.status}`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read; !(read = await reader.read()).done; ) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection closed before the reply ended");
}

function setUnderWay(controller) {
  underWay = controller;
  ui.send.hidden = ui.clear.disabled = Boolean(controller);
  ui.stop.hidden = !controller;
}

function showError(message) {
  ui.error.textContent = message;
  ui.error.hidden = !message;
}

async function ask(content) {
  const question = { role: "user", content };
  const bubble = element("div", [content], { className: "question" });
  const reply = new Reply();
  showError("");
  ui.prompt.value = "";
  ui.messages.append(bubble, reply.node);
  ui.messages.scrollTop = ui.messages.scrollHeight;

  setUnderWay(new AbortController());
  try {
    for await (const chunk of chunksOf(await post([...conversation, question], underWay.signal))) reply.add(chunk);
  } catch (error) {
    if (!underWay.signal.aborted) showError(`The request failed: ${error.message}`);
  }
  setUnderWay(null);

  if (reply.firstToken) {
    reply.finish();
    conversation.push(question, reply.message);
  } else {
    // Nothing came, so the question goes back to be sent again.
    bubble.remove();
    reply.node.remove();
    ui.prompt.value = [content, ui.prompt.value].filter(Boolean).join("\n");
  }
  (ui.key.hidden ? ui.prompt : ui.key).focus();
}

ui.composer.addEventListener("submit", (event) => {
  event.preventDefault();
  if (!underWay && ui.prompt.value.trim()) ask(ui.prompt.value);
});

ui.prompt.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  ui.composer.requestSubmit();
});

ui.stop.addEventListener("click", () => underWay.abort());

ui.clear.addEventListener("click", () => {
  conversation.length = 0;
  ui.messages.replaceChildren();
  showError("");
  ui.prompt.focus();
});
