// Fills the decoder in from its address, and gives it its paste back when the reader returns to the page.
addEventListener("DOMContentLoaded", () => {
  const decoder = [...document.querySelectorAll(".ddpviz")].map((view) => view.shadowRoot?.querySelector(".decoder")).find(Boolean);
  if (!decoder) return;
  const [box, isNewTorch] = ["textarea", ".release input"].map((selector) => decoder.querySelector(selector));

  // The tab's own storage ends with the tab. A browser may refuse it, or have no room.
  function kept() {
    try {
      return performance.getEntriesByType("navigation")[0].type === "navigate" ? null : JSON.parse(sessionStorage.getItem(location.href));
    } catch {
      return null;
    }
  }
  addEventListener("pagehide", () => {
    try {
      sessionStorage.setItem(location.href, JSON.stringify([box.value, isNewTorch.checked]));
    } catch {}
  });

  const error = new URLSearchParams(location.hash.slice(1)).get("error"); // not in the query, which goes to the host
  [box.value, isNewTorch.checked] = kept() ?? [error ?? "", new URLSearchParams(location.search).has("new-torch")];
  box.dispatchEvent(new Event("input"));
});
