// A button with data-copies copies that element's text. With no clipboard, as over plain HTTP, it selects it.
document.addEventListener("click", async ({ target }) => {
  const source = document.getElementById(target.dataset.copies);
  if (!source) return;
  getSelection().selectAllChildren(source);
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(source.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});

// Signing in again, in another tab, changes the token that a form has to send.
document.addEventListener("formdata", ({ formData }) => {
  const token = document.cookie.match(/\bmuster_csrf=(\w+)/)?.[1];
  if (token && formData.has("csrfmiddlewaretoken")) formData.set("csrfmiddlewaretoken", token);
});

// Reloading the answer to a form then fetches the page, and does not send the form again.
history.replaceState(history.state, "");
document.querySelector('[aria-invalid="true"]')?.focus();

// On a phone the pages' links do not all fit.
const current = document.querySelector(".top [aria-current]");
if (current) current.parentElement.scrollLeft = current.offsetLeft - innerWidth / 2;
