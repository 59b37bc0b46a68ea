// The buttons that only reshape the form do so in place, which leaves the browser's history alone.
import { preview, showUnreachable } from "./preview.js";

async function reshape(form, button) {
  form.inert = true;
  try {
    const response = await fetch(form.getAttribute("action"), { method: "POST", body: new FormData(form, button) });
    const page = new DOMParser().parseFromString(await response.text(), "text/html");
    const next = page.getElementById("editor");
    if (!next) return response.redirected ? location.reload() : showUnreachable(true);
    form.replaceWith(next);
    (next.querySelector("[autofocus]") ?? next.querySelector(button.id ? `#${button.id}` : "#add"))?.focus();
    preview();
  } catch {
    showUnreachable(true);
  } finally {
    form.inert = false;
  }
}

document.addEventListener("submit", (event) => {
  if (!event.submitter?.matches("[data-in-place]")) return;
  event.preventDefault();
  reshape(event.target, event.submitter);
});

document.addEventListener("change", ({ target }) => {
  if (target.id === "file" && target.files.length) target.form.requestSubmit(document.getElementById("open"));
});
