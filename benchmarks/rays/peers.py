"""The same work in nerfacc, value and gradient."""


def nerfacc_step(op, workload):
    import nerfacc
    import torch

    r = {name: torch.from_numpy(x).cuda() for name, x in workload.items()}
    ids, rays, ts, deltas = r["ray_ids"].long(), len(r["starts"]), r["ts"], r["deltas"]
    info = torch.stack([r["starts"], r["counts"]], 1).long()
    weights, sigmas, colors = (r[name].requires_grad_() for name in ("weights", "sigmas", "colors"))
    t0, t1 = ts - deltas / 2, ts + deltas / 2

    def total(w, values=None):
        return nerfacc.accumulate_along_rays(w, values, ids, rays)

    def distortion(w):
        before = nerfacc.exclusive_sum(w, info), nerfacc.exclusive_sum(w * ts, info)
        return total(2 * w * (ts * before[0] - before[1]) + w * w * deltas / 3)

    def step():
        if op == "distortion_loss":
            out, inputs = [distortion(weights)], [weights]
        else:
            w = nerfacc.render_weight_from_density(t0, t1, sigmas, packed_info=info)[0]
            out = [total(w, colors), total(w), total(w, ts[:, None]), distortion(w)]
            inputs = [sigmas, colors]
        return torch.autograd.grad(out, inputs, [y.detach() for y in out])

    return step
