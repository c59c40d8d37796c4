// Ranks the sections that _ext/search.py lists in SEARCH. `Stemmer` and `stopwords` are Sphinx's.
addEventListener("DOMContentLoaded", () => {
  const WORD = /\d+\.\d+|in-place|[\p{L}\d_]+/giu;
  const IN_PLACE = "modified by an inplace operation";
  // The pages that answer a question come before those that only mention its words.
  const WEIGHTS = [
    [/^book\/index|^notebooks\/0[126]/, 1.5],
    [/^book\/(decoder|faq|reference\/cheat-sheet)|^notebooks\/(0[345]|1[23])/, 1.25],
    [/^book\/(workshop|contributing)/, 0.6],
  ];
  // The course mostly calls these flags by what they do. Such words add to a section's score, and are not required.
  const inCourseWords = (query) => query.replace(/\b(?:broadcast|forward_sync)_buffers\b/gi, "$& fix: turn the broadcast off");
  const SHORTEST_PREFIX = 4;
  const LONGEST_QUOTATION = 260;
  const SHORTEST_QUOTATION = 20;
  const MORE_SECTIONS = 3;

  const make = (tag, properties, ...children) => {
    const element = Object.assign(document.createElement(tag), properties);
    element.append(...children);
    return element;
  };
  const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

  const stemmer = new Stemmer();
  const stems = new Map();
  const wordsIn = (text) => (text.toLowerCase().match(WORD) ?? []).filter((word) => !stopwords.includes(word));
  const stem = (word) => stems.get(word) ?? stems.set(word, stemmer.stemWord(word.replace("-", ""))).get(word);
  /** A name such as `broadcast_buffers` also stands for its parts. */
  const termsIn = (text) => wordsIn(text).flatMap((word) => (word.includes("_") ? [word, ...wordsIn(word.replaceAll("_", " "))] : word)).map(stem);
  const fits = (term, wanted) => (term === wanted ? 1 : wanted.length >= SHORTEST_PREFIX && term.startsWith(wanted) ? 0.3 : 0);
  const countIn = (terms, wanted) => sum(terms.map((term) => fits(term, wanted)));

  /** No page has all the words of a pasted error, so look for those by which torch's message is known. */
  function messageIn(query) {
    const { inplace, ...others } = SEARCH.messages;
    if (new RegExp(inplace, "i").test(query)) return IN_PLACE;
    return new RegExp(Object.values(others).join("|"), "i").exec(query)?.[0];
  }

  /** BM25, with more weight for a heading and less for code. `missing` counts the required terms that a section lacks. */
  function rank(required, wanted) {
    const counted = SEARCH.sections.map((section) => {
      const [heading, title, prose, code] = [[section.heading], [section.title], section.prose, section.code].map((texts) => termsIn(texts.join("\n")));
      const counts = wanted.map((term) => 3 * countIn(heading, term) + countIn(title, term) + countIn(prose, term) + countIn(code, term) / 2);
      return { section, counts, length: prose.length + code.length / 2 };
    });
    const meanLength = sum(counted.map(({ length }) => length)) / counted.length;
    const rarity = wanted.map((_, at) => Math.log(1 + counted.length / (1 + counted.filter(({ counts }) => counts[at]).length)));
    const hits = counted.map(({ section, counts, length }) => {
      const weight = WEIGHTS.find(([pages]) => pages.test(section.page))?.[1] ?? 1;
      const score = weight * sum(counts.map((count, at) => (rarity[at] * count) / (count + 0.6 + (0.6 * length) / meanLength)));
      return { section, score, missing: required.filter((term) => !counts[wanted.indexOf(term)]).length };
    });
    const fewest = Math.min(required.length - 1, ...hits.map(({ missing }) => missing));
    return hits.filter(({ missing }) => missing === fewest).sort((a, b) => b.score - a.score);
  }

  /** Each page's best sections. A page that returns to the subject comes before one that touches it once. */
  function byPage(hits) {
    const pages = new Map();
    for (const hit of hits) pages.set(hit.section.page, [...(pages.get(hit.section.page) ?? []), hit].slice(0, 1 + MORE_SECTIONS));
    const total = (its) => sum(its.map(({ score }, at) => score / 3 ** at));
    return [...pages.values()].sort((a, b) => total(b) - total(a)).map((its) => its.map(({ section }) => section));
  }

  /** The sentence with most of the terms. Of equals, prose comes before code, and a bare "No." last. */
  function quote({ prose, code }, required) {
    const sentences = [...prose, ...code];
    const scores = sentences.map((sentence) => {
      const terms = termsIn(sentence);
      return 2 * required.filter((term) => countIn(terms, term)).length + (sentence.length >= SHORTEST_QUOTATION);
    });
    return sentences[scores.indexOf(Math.max(...scores))] ?? "";
  }

  function marked(sentence, required) {
    const matches = [...sentence.matchAll(WORD)].filter(([word]) => required.some((term) => countIn(termsIn(word), term)));
    const start = sentence.length > LONGEST_QUOTATION ? sentence.lastIndexOf(" ", (matches[0]?.index ?? 0) - LONGEST_QUOTATION / 3) + 1 : 0;
    const end = start + LONGEST_QUOTATION;
    const parts = [start > 0 ? "… " : ""];
    let at = start;
    for (const { 0: word, index } of matches.filter(({ index }) => index < end)) {
      parts.push(sentence.slice(at, index), make("mark", {}, word));
      at = index + word.length;
    }
    return [...parts, sentence.slice(at, end), end < sentence.length ? "…" : ""];
  }

  function result([best, ...more], required) {
    const link = (section, text) => {
      const find = encodeURIComponent([...quote(section, required)].slice(0, 80).join(""));
      return make("a", { href: `${section.page}.html?find=${find}#${section.anchor}` }, text);
    };
    const others = more.flatMap((section) => [" · ", link(section, section.heading)]);
    return make(
      "li",
      {},
      link(best, best.heading === best.title ? best.title : `${best.title} › ${best.heading}`),
      make("p", { className: "context" }, ...marked(quote(best, required), required)),
      more.length > 0 ? make("p", { className: "also" }, "Also in: ", ...others.slice(1)) : "",
    );
  }

  const query = new URLSearchParams(location.search).get("q")?.trim();
  if (!query) return;
  document.querySelectorAll("input[name=q]").forEach((field) => (field.value = query));
  const results = document.getElementById("search-results");
  const message = messageIn(query);
  if (message) {
    const link = make("a", { className: "action", href: `book/decoder.html#error=${encodeURIComponent(query)}` }, "Decode this error");
    results.append(make("p", { className: "lesson-bar" }, link, "The decoder says what it means, and what to check."));
  }
  const required = [...new Set(wordsIn(message ?? query).map(stem))];
  const hits = rank(required, [...new Set(termsIn(inCourseWords(message ?? query)))]);
  const pages = byPage(hits);
  const found = `Found on ${pages.length} ${pages.length === 1 ? "page" : "pages"}.`;
  const summary = hits.length === 0 ? "No page has these words." : hits[0].missing ? "No section has all these words. These have some." : found;
  results.append(
    make("p", { className: "search-summary", role: "status" }, summary),
    make("ul", { className: "search" }, ...pages.map((sections) => result(sections, required))),
  );
});
