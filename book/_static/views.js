// Holds back what follows a question until it is answered, unless a link from search or the decoder asks for it.
addEventListener("DOMContentLoaded", () => {
  const inView = (element, selector) => element.querySelector(".ddpviz")?.shadowRoot?.querySelector(selector);
  const isCode = (element) => element.matches(".cell") && !inView(element, ".question");

  /** All that follows a question in its section, but for the code that the question may be about. */
  function answerTo(question) {
    const rest = [];
    for (let next = question.nextElementSibling; next && !next.matches("section"); next = next.nextElementSibling) rest.push(next);
    const reveal = rest.findIndex((element) => element.matches(".cell"));
    if (reveal < 0 || !isCode(rest[reveal])) return [];
    return [...rest[reveal].querySelectorAll(".cell_output"), ...rest.slice(reveal + 1)];
  }

  // The theme makes wide code reachable by keyboard when the window changes, and cannot measure what is hidden.
  const measureAgain = () => dispatchEvent(new Event("resize"));
  document.addEventListener("toggle", measureAgain, true);

  // A later question of the same section is itself held back by an earlier one, so each keeps its own list.
  const waiting = new Map();
  const unfolders = new Map();
  function refold() {
    document.querySelectorAll(".held-back").forEach((element) => element.classList.remove("held-back"));
    [...waiting.values()].flat().forEach((element) => element.classList.add("held-back"));
  }

  const questions = [...document.querySelectorAll(".bd-article .cell")].filter((cell) => inView(cell, ".question"));
  for (const question of questions.reverse()) {
    const answer = answerTo(question);
    if (answer.length === 0) continue;
    const skip = Object.assign(document.createElement("button"), { type: "button", className: "action", textContent: "Show it without answering" });
    const bar = Object.assign(document.createElement("p"), { className: "lesson-bar predict-first on-screen" });
    bar.append("The result appears here when you have made your prediction.", skip);
    answer[0].before(bar);
    waiting.set(question, answer);
    const unfold = () => {
      waiting.delete(question);
      bar.remove();
      refold();
      measureAgain();
    };
    unfolders.set(question, unfold);
    question.addEventListener("ddpviz-answered", unfold);
    skip.addEventListener("click", () => {
      unfold();
      Object.assign(answer[0], { tabIndex: -1 }).focus({ preventScroll: true }); // the button that had the focus is gone
    });
  }
  refold();

  // Such a link names a section, and quotes a passage of it in `find`.
  const words = new URLSearchParams(location.search).get("find");
  const section = words !== null && document.getElementById(location.hash.slice(1));
  if (!section) return;
  unfolders.forEach((unfold, question) => question.parentElement === section && unfold());
  const letters = (text) => text.replace(/[^\p{L}\d]/gu, "").toLowerCase();
  const holders = [...section.querySelectorAll("tr, p, dt, li, pre")].filter((each) => letters(each.textContent).includes(letters(words)));
  const passage = holders.find((each) => !holders.some((inner) => inner !== each && each.contains(inner)));
  if (!passage) return;
  passage.classList.add("found");
  passage.closest("details")?.setAttribute("open", "");
  if (performance.getEntriesByType("navigation")[0].type !== "navigate") return; // the browser restores the reader's place
  // Only after the browser's own scroll to the section, and after the views above have taken their size.
  const show = () => {
    section.scrollIntoView({ behavior: "instant" });
    if (passage.getBoundingClientRect().bottom > innerHeight) passage.scrollIntoView({ behavior: "instant", block: "center" });
  };
  addEventListener("load", () => requestAnimationFrame(() => requestAnimationFrame(show)));
});
