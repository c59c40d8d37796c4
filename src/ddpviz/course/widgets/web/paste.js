// Finds torch's errors in a paste. It reports what the text says, and concludes nothing.

// The escape character may be there, spelled out by a log, or lost in copying.
const COLOUR = /(?:\x1b|\\x1b|\\033|\\u001b|\\e|\^\[|␛|\ufffd)\[[\d;?]{0,40}[A-Za-z]|\[\d{1,3}(?:;\d{1,3}){0,10}m/g;
const LINE_END = /\r\n?|\n|\\r\\n|\\n/;
// Launchers' marks for a rank: torch's own and Open MPI's.
const RANK = /^(?:\[rank[ =]?(\d+)\]:?|\[\d+,(\d+)\]<std(?:err|out)>:)/i;
const TASK = /^\s{0,5}(\d{1,5}):(?: |$)/; // srun's, which a wrapped line can imitate
const OTHER_PREFIX = new RegExp(
  [
    /[>│┃|#]/, // a quotation, a box, a comment
    /E {3}/, // pytest
    /\[default\d+\]:/, // torchrun's --tee, which counts within one machine
    /\(\w+ pid=\d+[^)]{0,60}\)/, // Ray
    /\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?:[.,]\d+)?Z?\]?/,
    /(?:- )?\[?(?:DEBUG|INFO|WARNING|ERROR|CRITICAL)\]?(?::| -| )/,
    /[a-z][\w.-]{0,40}\d(?:: | +\| )/, // a host or a container
  ].map((prefix) => `^(?:${prefix.source})`).join("|"),
);
const SPAWNED = /^-- Process (\d+) terminated with/;
const FRESH_START = /^(?:Traceback|[\w.]{0,80}(?:Error|Warning):)/;
const SPACING = /[\s│┃\u200b\ufeff]+/g;

const REACH = 1500; // how far past its first words a message's details can be
// One message can hold the words of a general kind and of a particular one. Only the particular one counts.
const GIVES_WAY_TO = {
  "unfinished-reduction": ["unused-output", "graph-changed"],
  view: ["hook-view"],
  "socket-timeout": ["timeout"],
  "socket-closed": ["lost-peer"],
};
const SAME_MESSAGE = 250; // characters between the two

/**
 * The distinct errors in order of appearance, each with its `kind`, `ranks`, and the details that it gives.
 * The patterns are those of trace/messages.py.
 */
export function findErrors(paste, { messages, versions, tensor }) {
  // These match text from which all spacing is gone, so that it does not matter where a line was wrapped.
  const squeezed = (pattern, flags) => new RegExp(pattern.replaceAll(" ", ""), flags);
  const signs = Object.fromEntries(Object.entries(messages).map(([kind, pattern]) => [kind, squeezed(pattern, "gi")]));
  const parts = { comingVersions: squeezed(`^:.{0,200}?${versions}`), tensor: squeezed(`${tensor}$`) };
  const found = [...streams(paste)].flatMap((stream) => signsIn(stream, signs, parts)).sort((a, b) => a.line - b.line);
  const errors = new Map();
  let savers = new Set();
  for (const { kind, rank, details } of found) {
    const key = JSON.stringify([kind, details]);
    if (!errors.has(key)) errors.set(key, { kind, ...details, ranks: new Set() });
    const error = errors.get(key);
    if (rank !== null) error.ranks.add(rank);
    if (kind === "anomaly") savers.add(details.operation);
    // Anomaly mode's warning comes before its error. Of several, there is no telling which belongs.
    if (kind === "inplace" && savers.size === 1) error.saver ??= [...savers][0];
    if (kind === "inplace" || kind === "not-a-number") savers = new Set();
  }
  // That warning needs a card only where its error is missing.
  const faults = [...errors.values()].filter((error) => error.kind !== "anomaly");
  const shown = faults.length > 0 ? faults : [...errors.values()];
  return withoutBareRepeats(shown).map((each) => ({ ...each, ranks: [...each.ranks].sort((a, b) => a - b) }));
}

/** A title or a cut-off copy adds nothing to the full message. */
function withoutBareRepeats(errors) {
  const isBare = (error) => error.found === undefined && error.names === undefined && error.operation === undefined;
  const detailed = new Set(errors.filter((error) => !isBare(error)).map((error) => error.kind));
  return errors.filter((error) => !isBare(error) || !detailed.has(error.kind));
}

/** Each rank's lines, taken apart from the others' and joined with no spacing. */
function streams(paste) {
  const byRank = new Map();
  let [rank, spawned] = [null, null];
  const lines = paste.replace(COLOUR, "").split(LINE_END).filter((line) => line.trim());
  const hasTasks = lines.filter((line) => TASK.test(line)).length > lines.length / 3;
  lines.forEach((whole, line) => {
    const [marked, text] = withoutPrefixes(whole, hasTasks);
    const process = SPAWNED.exec(text);
    if (process) spawned = Number(process[1]);
    // A line with no mark is the wrapped rest of the one before, unless it plainly begins something.
    if (marked !== null) rank = marked;
    else if (FRESH_START.test(text)) rank = spawned;
    if (!byRank.has(rank)) byRank.set(rank, { rank, text: "", starts: [] });
    const stream = byRank.get(rank);
    stream.starts.push([stream.text.length, line]);
    stream.text += text.replace(SPACING, "");
  });
  return byRank.values();
}

function withoutPrefixes(line, hasTasks) {
  const task = hasTasks && TASK.exec(line);
  let rank = task ? Number(task[1]) : null;
  let text = line.slice(task ? task[0].length : 0).trimStart();
  for (let depth = 0; depth < 8; depth++) {
    const mark = RANK.exec(text);
    const prefix = mark ?? OTHER_PREFIX.exec(text);
    if (!prefix) break;
    if (mark) rank = Number(mark[1] ?? mark[2]);
    text = text.slice(prefix[0].length).trimStart();
  }
  return [rank, text];
}

function signsIn({ rank, text, starts }, signs, parts) {
  return Object.entries(signs).flatMap(([kind, sign]) => {
    let at = 0;
    return [...text.matchAll(sign)].flatMap((match) => {
      const around = before(match, text, SAME_MESSAGE) + text.substr(match.index, SAME_MESSAGE);
      if (GIVES_WAY_TO[kind]?.some((particular) => around.search(signs[particular]) >= 0)) return [];
      while (starts[at + 1]?.[0] <= match.index) at++;
      const details = DETAILS[kind] ? DETAILS[kind](match, text, parts) : {};
      return details ? [{ kind, rank, line: starts[at][1], details }] : [];
    });
  });
}

const before = (match, text, length) => text.slice(Math.max(0, match.index - length), match.index);
const after = (match, text, length) => text.substr(match.index + match[0].length, length);

function parametersWithoutGradient(match, text) {
  const own = after(match, text, REACH).split("finishedreduction")[0];
  const names = /Parameterswhichdidnotreceivegradforrank\d+:([\w.,]+?)(?:Parameterindices|,[\w.]*$)/.exec(own);
  return names ? { names: names[1].split(",").filter(Boolean) } : {};
}

// Each gives a message's details, or null where a later sign of the same message will give them.
const DETAILS = {
  inplace(match, text, { comingVersions, tensor }) {
    if (match[1] === undefined) return comingVersions.test(after(match, text, 260)) ? null : {};
    const [, type, sizes, maker] = tensor.exec(before(match, text, 260)) ?? [];
    const shape = sizes?.split(",").filter(Boolean).map(Number);
    const isWhole = after(match, text, 1).toLowerCase() === "i"; // "instead"
    return { type, shape, maker, found: Number(match[1]), expected: Number(match[2]), isWhole };
  },
  "ready-twice"(match, text) {
    const name = /withname([\w.]{1,200})hasbeen$/.exec(before(match, text, 220));
    return name ? { names: [name[1]] } : {};
  },
  "unfinished-reduction": parametersWithoutGradient,
  "unused-output": parametersWithoutGradient,
  timeout(match, text) {
    const operation = /^:WorkNCCL\((?:SeqNum=\d+,)?OpType=(\w+)/.exec(after(match, text, 80));
    return operation ? { operation: operation[1] } : {};
  },
  anomaly: (match) => ({ operation: match[1] }),
};
