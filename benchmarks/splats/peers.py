"""The same work in gsplat, in its unpacked mode."""


def gsplat_step(scene, gradients):
    import gsplat
    import torch

    *arrays, viewmats, Ks = (torch.from_numpy(x).cuda() for x in scene[:7])
    arrays = [x.requires_grad_(gradients) for x in arrays]

    def step():
        size = scene.width, scene.height
        images = gsplat.rasterization(*arrays, viewmats, Ks, *size, sh_degree=3, packed=False)[:2]
        if gradients:
            return torch.autograd.grad(images, arrays, [y.detach() for y in images])
        return images

    return step
