// The buttons that only reshape the form do so in place. What is typed survives a reload, and going back.
import { preview, showUnreachable } from "./preview.js";

const DRAFT = `muster-draft${location.search}`;
const NOT_DRAFTED = ["csrfmiddlewaretoken", "file", "nonce"];
const editor = () => document.getElementById("editor");

function keepDraft() {
  const typed = [...new FormData(editor())].filter(([name]) => !NOT_DRAFTED.includes(name));
  sessionStorage[DRAFT] = JSON.stringify(typed);
}

async function reshape(body, focusId) {
  const form = editor();
  const opened = [...form.querySelectorAll("details[open]")].map((one) => one.id);
  form.inert = true;
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body });
    const next = new DOMParser().parseFromString(await response.text(), "text/html").getElementById("editor");
    if (!next) return preview();
    form.replaceWith(next);
    for (const id of opened) document.getElementById(id)?.setAttribute("open", "");
    (next.querySelector("[autofocus]") ?? document.getElementById(focusId))?.focus();
    keepDraft();
    preview();
  } catch {
    showUnreachable(true);
  } finally {
    form.inert = false;
  }
}

function restoreDraft() {
  const body = new FormData();
  for (const [name, value] of JSON.parse(sessionStorage[DRAFT])) body.append(name, value);
  body.set("csrfmiddlewaretoken", new FormData(editor()).get("csrfmiddlewaretoken"));
  body.set("action", "show");
  reshape(body);
}

document.addEventListener("submit", (event) => {
  const button = event.submitter;
  if (!button?.matches("[data-in-place]")) return;
  event.preventDefault();
  reshape(new FormData(event.target, button), button.id === "open" ? "file" : button.id || "add");
});
document.addEventListener("change", ({ target }) => {
  if (target.id === "file" && target.files.length) target.form.requestSubmit(document.getElementById("open"));
});
document.addEventListener("input", keepDraft);

const cameBack = performance.getEntriesByType("navigation")[0]?.type !== "navigate";
if (cameBack && sessionStorage[DRAFT]) restoreDraft();
else sessionStorage.removeItem(DRAFT);
if (editor().matches("[data-answered]")) keepDraft();
