// A button with data-copies copies that element's text. Without the clipboard, as over plain HTTP, it selects it.
document.addEventListener("click", async ({ target }) => {
  const source = document.getElementById(target.dataset.copies);
  if (!source) return;
  getSelection().selectAllChildren(source);
  if (!navigator.clipboard) return;
  await navigator.clipboard.writeText(source.textContent);
  target.textContent = "Copied";
  setTimeout(() => (target.textContent = "Copy"), 1500);
});
