from dataclasses import replace

from bitlathe.hooks import hookimpl


class Retune:
    def __init__(self, options):
        self.options = options

    @hookimpl
    def bitlathe_tune_model(self, network, grids):
        teacher = [logits.softmax(-1) for logits in network.forward()]

        def loss(batch, logits):
            return -(teacher[batch] * logits.log_softmax(-1)).sum()

        def total(grids):
            return network.total(sum(loss(*pair) for pair in enumerate(network.forward(grids))))

        for _ in range(self.options.rounds):
            tuned = dict(grids)
            for block, gradients in network.backward(loss, grids):
                by_batch = [gradients(batch) for batch in range(network.batch_count)]
                for name, layer in block.layers.items():
                    gradient = sum(own[name] for own in by_batch)
                    slopes = layer.scheme.grouped(gradient * layer.weight).sum(-1)
                    scales = grids[name].scales * (1 - 0.004 * slopes.sign())
                    tuned[name] = network.limits.fit(
                        replace(grids[name], scales=scales), layer.scheme
                    )
            if total(tuned) >= total(grids):
                break
            grids = tuned
        return grids
