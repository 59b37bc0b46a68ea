// Loaded before the stylesheets, so that a chosen theme applies before the first paint.
const root = document.documentElement;
if (localStorage.musterTheme) root.dataset.theme = localStorage.musterTheme;

addEventListener("click", (event) => {
  if (event.target.id !== "theme") return;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  root.dataset.theme = (root.dataset.theme ?? system) === "dark" ? "light" : "dark";
  if (root.dataset.theme === system) localStorage.removeItem("musterTheme");
  else localStorage.musterTheme = root.dataset.theme;
});
