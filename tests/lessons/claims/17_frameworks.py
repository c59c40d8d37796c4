assert not any(isinstance(layer, nn.modules.batchnorm._NormBase) for layer in TinyBert().modules())
assert [name for name, _ in TinyBert().named_buffers()] == ["position_ids"]
assert "position_ids" not in TinyBert().state_dict()
assert "LongTensor [1, 12]]" in failed.error
assert [(each.cause, each.tensor) for each in failed.findings] == [("buffer-broadcast", "position_ids")]
assert culprit_line(failed) == "passage_vectors = model(passages)"

assert (fixed.outcome, fixed.findings) == ("ok", [])
newest = ddpviz.run(main, buffer_sync="preserve")
assert (newest.outcome, [each.severity for each in newest.findings]) == ("ok", ["note"])
assert {change.changed for sync in events(newest, "Sync", rank=1) for change in sync.changes} == {False}
assert (retriever.outcome, retriever.findings) == ("ok", [])
assert [sync.call for sync in events(retriever, "Sync")] == [1, 1]
for answer in without_broadcast, like_lightning:
    assert_accepted("fix-the-loop", answer, original=main)


def with_indices(change):
    class Bert(TinyBert):
        def embed(self, tokens):
            return self.words(tokens) + self.positions(change(self.position_ids[:, : tokens.shape[1]]))

    return lambda rank: fit(Bert(), compute_loss)


assert_accepted("fix-the-loop", with_indices(torch.clone), original=main)
assert_refused("fix-the-loop", with_indices(torch.detach), original=main, saying="in-place error")
first_under_no_sync = edited(
    compute_loss, ("query_vectors = model", "with model.no_sync(): query_vectors = model")
)
assert_accepted("fix-the-loop", lambda rank: fit(TinyBert(), first_under_no_sync), original=main)
