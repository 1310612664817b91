// The page may be reached at another address than the one that it was published to.
const here = (location.protocol + "//" + location.host + location.pathname)
  .replace(/\/(index\.html)?$/, "");
const quoted = /^[\w@%+=:,./-]+$/.test(here) ? here : "'" + here.replaceAll("'", "%27") + "'";
for (const url of document.querySelectorAll(".url")) url.textContent = quoted;

for (const button of document.querySelectorAll("button")) {
  const line = button.previousElementSibling;
  button.hidden = false;
  button.addEventListener("click", async () => {
    getSelection().selectAllChildren(line);
    // Over plain HTTP there is no navigator.clipboard.
    if (navigator.clipboard) await navigator.clipboard.writeText(line.textContent);
    else document.execCommand("copy");
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}
