// The conversation: the composer, the key, and the one request that may run at a time.

import { fetchModel, useKey } from "./api.js";
import { markInvalid, requestFields, systemMessages } from "./settings.js";
import { closeCard } from "./tokens.js";
import { Turn } from "./turn.js";

const $ = (selector) => document.querySelector(selector);
const message = $("#message");
const scroller = $("#scroller");

const turns = [];
let model = null; // its card, once the server has answered
let running = null; // the AbortController of the request in flight

async function connect() {
  try {
    model = await fetchModel();
  } catch (error) {
    $("#server-error").textContent = error.message;
    $("#server-error").classList.toggle("notice", error.status === 401 && !$("#key").value);
    if (error.status === 401) askForKey();
    return;
  }
  const nameStart = model.id.lastIndexOf("/") + 1;
  $("#publisher").textContent = model.id.slice(0, nameStart);
  $("#model-name").textContent = model.id.slice(nameStart);
  $("#server-error").textContent = "";
  $("#key-form").hidden = true;
}

function askForKey() {
  $("#key-form").hidden = false;
  $("#key").focus();
  $("#key").select();
}

async function isReady() {
  if (!model) await connect();
  return model && !running;
}

async function send() {
  if (!(await isReady()) || !message.value.trim()) return;
  ask(message.value);
  message.value = "";
}

function ask(question) {
  const messages = [...systemMessages(), ...turns.flatMap((turn) => turn.messages), { role: "user", content: question }];
  const turn = new Turn({ model: model.id, messages, ...requestFields() }, model.max_model_len);
  const actions = {
    continue: () => run((signal) => turn.generate(signal)),
    replay: () => run((signal) => turn.replay(signal)),
    retry: () => ask(removeLastTurn()),
    edit: () => (message.value = [removeLastTurn(), message.value].filter(Boolean).join("\n\n")),
  };
  for (const [name, action] of Object.entries(actions)) {
    turn.button(name).onclick = () => {
      if (running) return;
      if (name !== "replay") focusComposer(); // the other buttons are about to disappear
      action();
    };
  }
  turns.push(turn);
  $("#turns").append(turn.element);
  scroller.scrollTop = scroller.scrollHeight;
  run((signal) => turn.generate(signal));
}

/** Returns its question. */
function removeLastTurn() {
  const turn = turns.pop();
  turn.element.remove();
  closeCard();
  return turn.question;
}

async function run(task) {
  setRunning(new AbortController());
  $("#announcer").textContent = "";
  const { error, summary } = await task(running.signal);
  setRunning(null);
  $("#announcer").textContent = summary;
  markInvalid(error?.param);
  if ([401, 404].includes(error?.status)) connect(); // the server has another key or model now
}

function setRunning(controller) {
  running = controller;
  $("#send").textContent = running ? "Stop" : "Send";
  // Unlike `disabled`, this leaves the keyboard's focus where it is.
  for (const button of document.querySelectorAll("article button:not([name=curl])")) {
    button.ariaDisabled = String(running !== null);
  }
}

/** On a touch screen, focus in the box would raise a keyboard over the reply. */
function focusComposer() {
  (hasTouchKeyboard() ? $("#send") : message).focus();
}

function hasTouchKeyboard() {
  return matchMedia("(pointer: coarse)").matches;
}

/** Keeps the end of the conversation in view as it grows, unless the reader has scrolled away from it. */
function followTheEnd() {
  let earlierHeight = 0;
  new ResizeObserver(() => {
    const wasAtEnd = scroller.scrollTop + scroller.clientHeight > earlierHeight - 40;
    earlierHeight = scroller.scrollHeight;
    if (wasAtEnd && turns.length) scroller.scrollTop = earlierHeight;
  }).observe($("#turns"));
}

$("#send").onclick = () => (running ? running.abort() : send());
message.onkeydown = (event) => {
  // An input method's Enter only confirms a word. Safari reports that by the key code alone.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key !== "Enter" || event.shiftKey || composing || hasTouchKeyboard()) return;
  event.preventDefault();
  send();
};
document.onkeydown = (event) => {
  if (event.key !== "Escape" || event.isComposing || $("#settings").matches(":popover-open")) return;
  if ($("#inspector").hidden) running?.abort();
  closeCard();
};
for (const example of $("#examples").children) {
  example.onclick = async () => {
    focusComposer();
    if (await isReady()) ask(example.textContent);
  };
}
$("#new-chat").onclick = () => {
  running?.abort();
  while (turns.length) removeLastTurn();
  focusComposer();
};
$("#key-form").onsubmit = async (event) => {
  event.preventDefault();
  useKey($("#key").value.trim());
  await connect();
  if ($("#key-form").hidden) focusComposer();
};

followTheEnd();
connect();
