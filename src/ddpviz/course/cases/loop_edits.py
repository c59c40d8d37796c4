"""For each of the five loops, the edits that depend on what it means."""

from ddpviz.comparison.training_loop import Edits, Impossible
from ddpviz.course.loops.source_edits import Edit, chain, define, rewrite, substitute

_EACH_INPUT = define("""
    class EachInput(nn.Module):
        def __init__(self, net):
            super().__init__()
            self.net = net

        def forward(self, *inputs):
            return [self.net(x) for x in inputs]
""")

RESNET: Edits = {
    "one-call": chain(
        _EACH_INPUT,
        substitute("make_resnet(device)", "EachInput(make_resnet(device))"),
        rewrite("first =", "second =", "first, second = model(images, images)"),
    ),
    "backward-each": rewrite(
        "second =",
        "loss.backward",
        """
        loss = F.cross_entropy(first, labels)
        loss.backward()
        second = model(images)
        """,
    ),
    "concatenate": rewrite(
        "first =", "second =", "first, second = model(torch.cat([images, images])).chunk(2)"
    ),
}

GAN: Edits = {
    "one-call": chain(
        _EACH_INPUT,
        substitute("moved(Discriminator(), device)", "EachInput(moved(Discriminator(), device))"),
        rewrite("on_real =", "on_fake =", "on_real, on_fake = discriminator(real, fake.detach())"),
        substitute("fooled =", "[fooled] ="),
    ),
    "backward-each": rewrite(
        "on_real =",
        "d_loss.backward",
        """
        on_real = discriminator(real)
        bce(on_real, 1).backward()
        on_fake = discriminator(fake.detach())
        bce(on_fake, 0).backward()
        d_loss = bce(on_real, 1) + bce(on_fake, 0)
        """,
    ),
    "concatenate": rewrite(
        "on_real =",
        "on_fake =",
        "on_real, on_fake = discriminator(torch.cat([real, fake.detach()])).chunk(2)",
    ),
}

TRIPLET3D: Edits = {
    "one-call": chain(
        _EACH_INPUT,
        substitute("make_embedder(device)", "EachInput(make_embedder(device))"),
        rewrite(
            "anchor =", "negative =", "anchor, positive, negative = model(anchors, positives, negatives)"
        ),
    ),
    "backward-each": Impossible(
        "The triplet loss needs all three embeddings at once, so there is no loss after the first forward."
    ),
    "concatenate": rewrite(
        "anchor =",
        "negative =",
        "anchor, positive, negative = model(torch.cat([anchors, positives, negatives])).chunk(3)",
    ),
}

TRIPLET3D_FOUR_CALLS: dict[str, Edit] = {
    "one-call": chain(
        _EACH_INPUT,
        substitute("moved(Embedder(), device)", "EachInput(moved(Embedder(), device))"),
        rewrite(
            "anchor =",
            "other =",
            "anchor, positive, negative, other = model(anchors, positives, negatives, negatives.flip(0))",
        ),
    ),
    "concatenate": rewrite(
        "anchor =",
        "other =",
        """
        volumes = torch.cat([anchors, positives, negatives, negatives.flip(0)])
        anchor, positive, negative, other = model(volumes).chunk(4)
        """,
    ),
}

EARLY_EXIT: Edits = {
    "one-call": rewrite("first =", "final =", "first, second, final = model(images)"),
    "backward-each": rewrite(
        "first =",
        "loss.backward",
        """
        loss = 0
        for exit, weight in [(1, 0.15), (2, 0.15), (3, 0.6)]:
            term = weight * F.cross_entropy(model(images, exit=exit), labels)
            term.backward()
            loss += term.detach()
        """,
    ),
    "concatenate": rewrite(
        "first =",
        "final =",
        """
        exits = model(torch.cat([images, images, images]))
        first, second, final = (scores.chunk(3)[i] for i, scores in enumerate(exits))
        """,
    ),
}

EARLY_EXIT_CHANGING_BACKWARD_EACH = rewrite(
    "first =",
    "loss.backward",
    """
    loss = 0
    for exit, weight in [(1, 0.15), (2, 0.15), (3, 0.6)]:
        if exit == 2 and warming_up:  # the second exit joins after the first step
            continue
        term = weight * F.cross_entropy(model(images, exit=exit), labels)
        term.backward()
        loss += term.detach()
    """,
)

CYCLEGAN: Edits = {
    "one-call": chain(
        define("""
            class Translator(nn.Module):
                def __init__(self, encoder, to_ct, to_mr):
                    super().__init__()
                    self.encoder, self.to_ct, self.to_mr = encoder, to_ct, to_mr

                def forward(self, ct, mr):
                    ct_code, mr_code = self.encoder(ct), self.encoder(mr)
                    fake_mr, fake_ct = self.to_mr(ct_code), self.to_ct(mr_code)
                    cycled = self.to_ct(self.encoder(fake_mr)), self.to_mr(self.encoder(fake_ct))
                    same = self.to_ct(self.encoder(ct)), self.to_mr(self.encoder(mr))
                    return ct_code, mr_code, fake_mr, fake_ct, *cycled, *same
        """),
        substitute("DDP(moved(Encoder(), device), find_unused_parameters=True)", "moved(Encoder(), device)"),
        substitute("DDP(moved(Decoder(), device), find_unused_parameters=True)", "moved(Decoder(), device)"),
        substitute(
            "    judge_ct = ",
            "    translator = DDP(Translator(encoder, to_ct, to_mr), find_unused_parameters=True)\n"
            "    judge_ct = ",
        ),
        rewrite(
            "ct_code =",
            "same_mr =",
            "ct_code, mr_code, fake_mr, fake_ct, cycled_ct, cycled_mr, same_ct, same_mr = translator(ct, mr)",
        ),
    ),
    # These two go as far as a cycle allows: it feeds the encoder its own translation.
    "backward-each": rewrite(
        "ct_code =",
        "loss.backward",
        """
        ct_code = encoder(ct)
        fake_mr = to_mr(ct_code)
        cycled_ct = to_ct(encoder(fake_mr))  # a cycle cannot be split: two encoder calls remain
        loss = mse(judge_mr(fake_mr), 1) + mse(regress_ct(ct_code), ct.mean())
        (loss + 10 * F.l1_loss(cycled_ct, ct)).backward()
        mr_code = encoder(mr)
        fake_ct = to_ct(mr_code)
        cycled_mr = to_mr(encoder(fake_ct))
        loss = mse(judge_ct(fake_ct), 1) + mse(regress_mr(mr_code), mr.mean())
        (loss + 10 * F.l1_loss(cycled_mr, mr)).backward()
        (5 * F.l1_loss(to_ct(encoder(ct)), ct)).backward()
        (5 * F.l1_loss(to_mr(encoder(mr)), mr)).backward()
        """,
    ),
    "concatenate": rewrite(
        "ct_code =",
        "same_mr =",
        """
        ct_code, mr_code = encoder(torch.cat([ct, mr])).chunk(2)
        fake_mr, same_mr = to_mr(torch.cat([ct_code, mr_code])).chunk(2)
        same_ct, fake_ct = to_ct(torch.cat([ct_code, mr_code])).chunk(2)
        # The fakes do not exist until the first call is over, so a second remains.
        fake_mr_code, fake_ct_code = encoder(torch.cat([fake_mr, fake_ct])).chunk(2)
        cycled_ct = to_ct(fake_mr_code)
        cycled_mr = to_mr(fake_ct_code)
        """,
    ),
}
