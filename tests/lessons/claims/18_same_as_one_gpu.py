assert equal == [4, 4] and unequal == [6, 6]


def first_parting(result):
    return [gap.differs for gap in result.stages.gaps].index(True), [each.cause for each in result.findings]


assert (healthy.verdict, healthy.findings) == ("same", [])
assert len(set(healthy.stages.losses[:2])) == 2 and min(arrow.angle for arrow in healthy.stages.own) > 0.1

assert (
    first_parting(summed) == (2, ["loss-not-a-mean"]) and "the same direction, half as long" in summed.reason
)

assert first_parting(by_tokens) == (2, ["loss-not-a-mean"]) and by_tokens.stages.received.angle > 0.1
assert by_tokens.stages.rows == [4, 4] and by_tokens.stages.gaps[2].distance < 0.02 < 0.1 < by_tokens.distance

assert first_parting(gathered) == (3, ["gather-cuts-gradient"])
assert "the same direction, half as long" in gathered.reason


def tokens_over_all_ranks(model, tokens, targets):
    total = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), ignore_index=0, reduction="sum")
    count = (targets != 0).sum()
    dist.all_reduce(count)
    return total / count


assert_refused("mean-over-all-tokens", tokens_over_all_ranks, saying="still divides by 3")
# It is the same on any number of ranks, but it is another loss.
assert_refused("mean-over-all-tokens", lambda model, x, y: model(x).square().mean(), saying="turned by")
assert_refused("mean-over-all-tokens", lambda model, x, y: model(x), saying="scalar outputs")


class Scaled(Gather):
    @staticmethod
    def backward(ctx, gradient):
        return gradient.chunk(dist.get_world_size())[dist.get_rank()] * dist.get_world_size()


assert_refused("gather-with-backward", Scaled, saying="only its own rows")
