plain = ddpviz.explain("mysteries/torchrun_script.py", buffer_sync="bump")
assert (plain.outcome, plain.findings, plain.limits) == ("ok", [], [])
assert plain.outputs[0].count("loss") == 2 and len(events(plain, "AllReduce")) == 4
assert _exit_code == 0  # of `!ddpviz explain`, which would not fail its cell

(finding,) = forecast.findings
assert (forecast.outcome, finding.cause, finding.tensor) == ("error", "buffer-broadcast", "spread")
assert culprit_line(forecast) == "weather = model(weather)"
assert (newer.outcome, [each.severity for each in newer.findings]) == ("ok", ["note"])
assert (classify.outcome, classify.findings, classify.limits) == ("ok", [], [])

assert compress.outcome == "ok"
assert [(each.cause, each.severity) for each in compress.findings] == [("unsynced-gradients", "wrong")]
assert ddpviz.explain("mysteries/semi_supervised.py", buffer_sync="bump").outcome == "error"
silent = ddpviz.explain("mysteries/semi_supervised.py", buffer_sync="preserve")
assert (silent.findings[0].tensor, silent.findings[0].ranks) == ("frequency", [1])

assert [(each.cause, each.severity) for each in explained.findings] == [("buffer-broadcast", "error")]
assert culprit_line(explained).startswith("noisy = model(") and explained.trace.emulated_gpus
assert [table[fix].verdict for fix in fixes] == ["exact", "exact", "changes-training"]
assert (table.original.verdict, table.recommended) == ("fails", "sync-off")
assert (first_edit.verdict, second_edit.verdict) == ("wrong", "exact")

assert watched.outcome == "ok" and len(watched.trace.ranks) == 2
assert [(each.cause, each.severity, each.ranks) for each in watched.findings] == [
    ("hidden-write", "wrong", [0, 1])
]
assert culprit_line(watched) == "weight.data.clamp_(-0.1, 0.1)"
assert "ddpviz, on rank 0" in job.stderr and "ddpviz, on rank 1" in job.stderr
assert "Traceback" not in job.stderr, job.stderr

# The snippet runs as a reader would paste it.
snippet = subprocess.run(["ddpviz", "snippet"], capture_output=True, text=True, check=True).stdout


def with_snippet(rank):
    import contextlib

    pasted = {}
    exec(snippet, pasted)
    exec(read("forecast.py").partition("dist.init_process_group")[0], pasted)
    model = pasted["DDP"](pasted["Forecaster"]())
    with contextlib.suppress(RuntimeError), pasted["name_the_buffer"](model):
        tomorrow = model(model.module.spread + 1)
        model(tomorrow).sum().backward()


printed = ddpviz.run(with_snippet, buffer_sync="bump", device="cpu", record=False).outputs[0]
assert "buffer spread" in printed and "model(tomorrow)" in printed, printed

mystery = "mysteries/semi_supervised.py"
assert_refused("diagnose-a-script", mystery, "healthy", None, saying="not healthy")
assert_refused("diagnose-a-script", mystery, "fails", 30, saying="runs to its end")
assert_refused("diagnose-a-script", mystery, "silently wrong", 31, saying="`loss -= 0.1")
assert_refused("diagnose-a-script", mystery, "broken", 30, saying="one of")

text = read("compress.py")
through_wrapper = text.replace("model.module.decode(code)", "model(x)")
for answer, reason in [
    (text.replace("model.module.", "model."), "AttributeError"),
    (through_wrapper.replace(" + 0.1 * code.abs().mean()", ""), "away from the right one"),
    (text.replace("DDP(Autoencoder())", "Autoencoder()").replace(".module.", "."), "wrapped no model in DDP"),
    (through_wrapper, "with the buffer broadcast of torch 2.11"),
    (text.replace("loss.backward()", "loss.backward("), "not valid Python"),
]:
    assert_refused("repair-a-script", answer, original=text, saying=reason)
by_hand = text.replace(
    "    optimizer.step()",
    "    for weight in model.parameters():\n"
    "        dist.all_reduce(weight.grad)\n"
    "        weight.grad /= 2\n"
    "    optimizer.step()",
)
assert_accepted("repair-a-script", by_hand, original=text)

text = read("forecast.py")
assert_refused("repair-a-script", text.replace("inplace=True", ""), original=text, saying="spread")
assert_accepted("repair-a-script", text.replace("* self.spread", "* self.spread.clone()"), original=text)
