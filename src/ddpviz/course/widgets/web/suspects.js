// What the in-place error's tensor and numbers suggest. The message never names the writer, so nothing here is sure.
import { PASSAGES } from "./passages.js";

// Each check is one run, and the three together leave no doubt.
const BROADCAST = {
  id: "buffer-broadcast",
  name: "DDP's buffer broadcast",
  check: "Wrap each model with `broadcast_buffers=False`. If the error goes, it was this.",
  lessons: [PASSAGES.broadcast, PASSAGES.decision],
};
const OTHER_BUFFER = { ...BROADCAST, lessons: [PASSAGES.otherBuffers, PASSAGES.decision] };
const OPTIMIZER = {
  id: "optimizer-step",
  name: "An optimizer step before the backward",
  check: "Leave out every `optimizer.step()`. If the error goes, it was this.",
  lessons: [PASSAGES.earlyStep, PASSAGES.carriedState],
};
const USER_WRITE = {
  id: "user-inplace",
  name: "An in-place write in the model or the loop",
  check: "It is this if the error stays without DDP and with no optimizer step. Look for `+=`, `x[i] = ...`, `inplace=True`, or a method that ends in `_`.",
  lessons: [PASSAGES.ownWrite, PASSAGES.writes],
};
const LATE_WRAPPING = {
  id: "late-wrapping",
  name: "Wrapping the model after a forward",
  why: "This is rare. DDP's one copy at wrapping still counts as a write, to the weights and the buffers.",
  check: "Wrap the model before its first forward. If the error goes, it was this.",
  lessons: [],
};
const VIEW = /^(?:AsStrided|T|Transpose|Permute|View|UnsafeView|ReshapeAlias|Slice|Select|Expand|Squeeze|Unsqueeze|Split|SplitWithSizes|Unbind|Alias)(?:Backward)?\d*$/;
const NOT_FLOAT = /Bool|Byte|Char|Short|Int|Long/;

const because = (suspect, why) => ({ ...suspect, why });
const times = (count) => ({ 1: "once", 2: "twice" })[count] ?? `${count} times`;

/** `likely` is the suspect that fits best, if one does. `others` are those that the message leaves open. */
export function readInplace(error, fixes, isNewTorch) {
  const [likely, ...others] = isNewTorch ? withoutBroadcast(suspects(error)) : suspects(error);
  const release = isNewTorch ? "On your PyTorch" : "From PyTorch 2.12";
  return {
    title: "A saved tensor was overwritten",
    facts: facts(error),
    likely,
    others,
    advice: `The message does not name the writer. \`ddpviz explain train.py\` runs your script and names the line. ${release}, the broadcast before a forward no longer raises this error.`,
    lessons: [PASSAGES.explain],
  };
}

function withoutBroadcast([likely, ...others]) {
  const isBroadcast = (suspect) => suspect?.id === BROADCAST.id;
  return [isBroadcast(likely) ? null : likely, ...others.filter((other) => !isBroadcast(other)), LATE_WRAPPING];
}

function facts({ type, shape, maker, saver, found, expected, isWhole }) {
  const lines = [];
  if (shape) lines.push(["Tensor", `\`${type}\` of shape \`[${shape.join(", ")}]\``]);
  if (maker) lines.push(["Output of", `\`${maker}\`, so gradients flow through it. It may be an activation, or a view of a weight.`]);
  if (saver) lines.push(["Saved for", `\`${saver}\`, says anomaly mode. That is the reader, not the writer.`]);
  if (found === undefined) lines.push(["Missing", "The shape and the two versions. Paste the rest of the line, if it has more."]);
  else if (found <= expected) lines.push(["Versions", `${found}, expected ${expected}. Writes only raise a version, so check the paste.`]);
  else {
    const doubt = isWhole ? "" : " (if the paste is not cut short)";
    lines.push(["Versions", `Saved at ${expected}, found at ${found}: written ${times(found - expected)} in between${doubt}`]);
    if (!shape) lines.push(["Missing", "The tensor's type and shape, which come just before the versions."]);
  }
  return lines;
}

function suspects(error) {
  const { type, shape, maker, saver, found, expected } = error;
  if (!shape || !(found > expected)) {
    return [
      null,
      because(BROADCAST, "If the tensor is a buffer, such as BatchNorm's running variance."),
      because(OPTIMIZER, "If it is a weight."),
      because(USER_WRITE, "If it is an input, or something that the forward computed."),
    ];
  }
  if (maker) return inTheGraph(error);
  if (expected === 0) {
    return [
      because(USER_WRITE, "Version 0 means that nothing had written to it when it was saved. That fits an input, a target or a mask. A buffer that DDP had broadcast would be higher."),
      because(BROADCAST, "If the forward makes the buffer anew, as in `self.scale = ...`, which starts it at 0 again."),
      !NOT_FLOAT.test(type) && because(OPTIMIZER, "If it is a weight that has not been written to since it was made or moved."),
    ].filter(Boolean);
  }
  if (NOT_FLOAT.test(type)) {
    const broadcast = because(OTHER_BUFFER, `A tensor of this type cannot be trained, so no optimizer writes to it. It fits a buffer that holds a mask or positions. ${broadcastCount(error)}`);
    const own = because(USER_WRITE, "If it is a mask or an index that your code fills in again.");
    return expected > 1 ? [broadcast, own] : [null, broadcast, own];
  }
  const own = because(USER_WRITE, "If your code updates a weight, a buffer or an input itself, as a moving average or a queue does.");
  if (expected === 1) {
    return [
      null,
      because(OPTIMIZER, "If it is a weight: version 1 fits one that was initialised or wrapped, and not yet stepped."),
      own,
      because(BROADCAST, `Wrapping and one broadcast take a buffer to 2. So only if it was saved before any broadcast, as in a first forward through \`.module\`.`),
    ];
  }
  const isBatchNorm = /BatchNorm/.test(saver ?? "");
  if (shape.length === 1 && (!saver || isBatchNorm)) {
    return [
      because(BROADCAST, `One row of ${shape[0]} numbers fits the running statistics of a BatchNorm with ${shape[0]} channels. ${broadcastCount(error)}`),
      because(OPTIMIZER, `If it is a weight with ${shape[0]} numbers, such as BatchNorm's own.`),
      own,
    ];
  }
  if (shape.length === 1 && /LayerNorm|GroupNorm/.test(saver)) {
    return [
      because(OPTIMIZER, "That layer has a weight of this shape, and no buffers."),
      because(OTHER_BUFFER, "If the model passes a buffer of its own to that operation."),
      own,
    ];
  }
  // A convolution's weight and a fixed filter have the same shapes, and anomaly mode names the same operation.
  const example = /Complex/.test(type) ? "rotary position embeddings" : "a fixed filter, a scale, a mask or a table of positions";
  return [
    null,
    because(OTHER_BUFFER, `If \`model.named_buffers()\` has this shape, or one that it is a slice or a view of. Models keep ${example} that way. ${broadcastCount(error)}`),
    because(OPTIMIZER, "If `model.named_parameters()` has this shape."),
    own,
  ];
}

function inTheGraph({ shape, maker, expected }) {
  const broadcast = because(BROADCAST, "Only if the forward stores this result in a buffer without detaching it.");
  if (!VIEW.test(maker)) {
    return [because(USER_WRITE, `It is something that the forward computed. ${whereToLook(maker)}`), broadcast];
  }
  const own = because(USER_WRITE, "If it is a view of something that the forward computed. A write to either overwrites both.");
  if (shape.length === 2 && expected > 0 && /^(?:AsStrided|T)(?:Backward)?\d*$/.test(maker)) {
    return [because(OPTIMIZER, `It is a view, and a linear layer saves its weight transposed. That fits \`nn.Linear(${shape[0]}, ${shape[1]})\`.`), own, broadcast];
  }
  return [null, own, because(OPTIMIZER, "If it is a view of a weight."), broadcast];
}

// The message names the tensor's latest operation, which is the write itself unless that operation saved its own result.
function whereToLook(maker) {
  if (/CopySlices/.test(maker)) return "`CopySlices` is the write itself: an assignment such as `x[i] = ...`, or a write to a slice.";
  return `The operation behind \`${maker}\` is either the write itself, or comes before it.`;
}

function broadcastCount({ found, expected }) {
  if (expected < 2) return "";
  return `As a buffer, it had been broadcast ${expected === 2 ? "" : "at most "}${times(expected - 1)} when it was saved, and was broadcast ${times(found - expected)} more before the backward.`;
}
