"""TensorRT's quantising pairs, and the sampling plugins of TensorRT and MMDeploy.

ONNX Runtime runs none of them, so each is held against NumPy, or against the standard operator in ONNX Runtime.
"""

import ml_dtypes
import numpy as np
import pytest
from helpers import assert_outputs_match, make_model, node, noise
from single_node import SingleNode, Weight, integers

import kilnrt

IMAGE = noise(2, 4, 9, 8)


def standard(op, *inputs, **attributes):
    return SingleNode(op, inputs, **attributes).reference()["y"]


# ---- Quantisation ----

ROUNDINGS = {
    "TRT_FP8": lambda x: x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "TRT_INT4": lambda x: np.rint(x).clip(-8, 7),
    "": lambda x: np.rint(x).clip(-128, 127),
}


@pytest.mark.parametrize("prefix", ROUNDINGS)
@pytest.mark.parametrize(
    ("shape", "repeats", "attributes"),
    [
        ((), (1, 1), {}),
        ((6,), (1, 32), {}),
        ((32,), (6, 1), {"axis": 1}),
        ((6, 2), (1, 16), {}),
        ((3, 32), (2, 1), {"axis": 0, "block_size": 2}),
    ],
)
def test_pairs(prefix, shape, repeats, attributes, device):
    x, scale = noise(6, 32) * 40, 2.0 ** integers(np.int8, *shape, low=-4, high=3).astype(np.float32)
    nodes = [
        node(f"trt.{prefix}QuantizeLinear", "x scale", "q", **attributes),
        node(f"trt.{prefix}DequantizeLinear", "q scale", **attributes),
    ]
    spread = np.kron(scale.reshape(6 // repeats[0], -1) if shape else scale, np.ones(repeats, np.float32))
    engine = kilnrt.build(make_model(nodes, {"x": x}, constants={"scale": np.float32(scale)}), device)
    assert_outputs_match(engine.run({"x": x}), {"y": ROUNDINGS[prefix](x / spread) * spread}, 0)


def test_stored_weights_of_four_bits(device):
    codes, scale = integers(np.int8, 32, 6, low=-8, high=7), noise(2, 6, dtype=np.float16)
    expected = np.float16(codes * scale.repeat(16, 0).astype(np.float32))
    for op, dtype in [("DequantizeLinear", ml_dtypes.int4), ("TRT_INT4DequantizeLinear", np.int8)]:
        case = SingleNode("trt." + op, [Weight(codes.astype(dtype)), scale], axis=0, block_size=16)
        assert_outputs_match(kilnrt.build(case.model(), device).run(case.feeds), {"y": expected}, 0)


# ---- Sampling ----


@pytest.mark.parametrize(
    ("number", "mode", "padding"), [(0, "linear", "zeros"), (1, "nearest", "border"), (2, "cubic", "reflection")]
)
def test_grid_sampler(number, mode, padding, device):
    grid, aligns = noise(2, 3, 5, 2), number % 2
    expected = standard("GridSample", IMAGE, grid, mode=mode, padding_mode=padding, align_corners=aligns)
    attributes = {"interpolation_mode": number, "padding_mode": number, "align_corners": aligns}
    SingleNode("mmdeploy.grid_sampler", [IMAGE, grid], **attributes).check(device, [expected])


def test_instance_norm(device):
    inputs = [IMAGE, *map(Weight, noise(2, 4))]
    expected = standard("InstanceNormalization", *inputs, epsilon=0.1)
    SingleNode("mmdeploy.TRTInstanceNormalization", inputs, epsilon=0.1).check(device, [expected])


@pytest.mark.parametrize(
    ("op", "groups", "has_mask", "has_bias"),
    [
        ("ModulatedDeformConv2d", {"group": 2, "deformable_group": 2}, True, True),
        ("mmdeploy.MMCVModulatedDeformConv2d", {"groups": 2, "deform_groups": 2}, True, False),
        ("mmdeploy.MMCVDeformConv2d", {"groups": 2, "deform_groups": 2}, False, False),
    ],
)
def test_deformable_convolution(op, groups, has_mask, has_bias, device):
    offsets, weights = noise(2, 2 * 2 * 6, 5, 10), Weight(noise(6, 2, 3, 2))
    mask, bias = noise(2, 2 * 6, 5, 10) if has_mask else None, Weight(noise(6)) if has_bias else None
    window = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 2, 1, 2], "group": 2, "offset_group": 2}
    expected = standard("DeformConv", IMAGE, weights, offsets, bias, mask, **window)
    inputs = [value for value in (IMAGE, offsets, mask, weights, bias) if value is not None]
    SingleNode(op, inputs, stride=[2, 1], dilation=[1, 2], padding=[1, 2], **groups).check(device, [expected])


def bilinear(image, y, x):
    """The channels at a place, with zeros around the image."""
    rows, columns = (np.maximum(0, 1 - abs(np.arange(size) - at)) for size, at in zip(image.shape[1:], (y, x)))
    return image @ columns @ rows


def aligned_region(image, box, scale, is_aligned, pool):
    """MMCV's 2 x 3 bins of 2 x 2 samples, for a box whose samples are inside the image."""
    left, top, right, bottom = box * scale - 0.5 * is_aligned
    height, width = np.maximum([bottom - top, right - left], 0 if is_aligned else 1)
    ys, xs = top + (np.arange(4) + 0.5) * height / 4, left + (np.arange(6) + 0.5) * width / 6
    samples = np.array([[bilinear(image, y, x) for x in xs] for y in ys])
    return pool(samples.reshape(2, 2, 3, 2, -1), (1, 3)).transpose(2, 0, 1)


BINS = {"output_height": 2, "output_width": 3, "sampling_ratio": 2}
REGIONS = np.float32([[0, 2, 2, 12, 9], [1, 3.3, 4, 4, 13.5], [1, 5, 2, 7, 3]])


@pytest.mark.parametrize(("is_aligned", "mode"), [(1, "avg"), (0, "max")])
def test_roi_align(is_aligned, mode, device):
    images, boxes = np.int32(REGIONS[:, 0]), REGIONS[:, 1:]
    transform = "half_pixel" if is_aligned else "output_half_pixel"
    attributes = BINS | {"spatial_scale": 0.5}
    expected = standard(
        "RoiAlign", IMAGE, boxes, np.int64(images), mode=mode, coordinate_transformation_mode=transform, **attributes
    )
    numbered = {"mode": int(mode == "avg"), "coordinate_transformation_mode": is_aligned}
    SingleNode("ROIAlign_TRT", [IMAGE, boxes, images], **numbered, **attributes).check(device, [expected])

    pool = np.mean if mode == "avg" else np.max
    expected = np.float32([aligned_region(IMAGE[i], box, 0.5, is_aligned, pool) for i, box in zip(images, boxes)])
    case = SingleNode("mmdeploy.MMCVRoiAlign", [IMAGE, REGIONS], aligned=is_aligned, mode=mode, **attributes)
    case.check(device, [expected])


@pytest.mark.parametrize(("is_aligned", "pool", "factor"), [(1, np.mean, -1.0), (0, np.max, 0.8)])
def test_regions_from_a_pyramid(is_aligned, pool, factor, device):
    levels = [noise(2, 4, side, side) for side in (32, 16, 8)]
    regions = np.float32([[0, 9, 9, 12, 11], [1, 9, 8, 20, 17], [1, 5, 6, 25, 27], [0, 7, 9, 14, 18]])
    expected = []
    for image, *box in regions:
        low, high = np.array(box[:2]), np.array(box[2:])
        level = int(np.clip(np.floor(np.log2(np.sqrt(np.prod(high - low)) / 4 + 1e-6)), 0, 2))
        if factor > 0:
            center, half = (low + high) / 2, (high - low + 1) * factor / 2 - 0.5
            low, high = center - half, center + half
        expected.append(aligned_region(levels[level][int(image)], np.r_[low, high], 0.5**level, is_aligned, pool))
    attributes = {"featmap_strides": [1.0, 2.0, 4.0], "finest_scale": 4, "roi_scale_factor": factor}
    attributes |= BINS | {"aligned": is_aligned, "pool_mode": int(pool is np.mean)}
    SingleNode("mmdeploy.MMCVMultiLevelRoiAlign", [regions, *levels], **attributes).check(
        device, [np.float32(expected)]
    )


@pytest.mark.parametrize("op", ["MultiscaleDeformableAttnPlugin_TRT", "mmdeploy.MMCVMultiScaleDeformableAttention"])
def test_deformable_attention(op, device):
    sizes, starts = np.int32([[5, 4], [2, 3]]), np.int32([0, 20])
    value, places, weights = noise(2, 26, 3, 8), noise(2, 7, 3, 2, 4, 2) / 3 + 0.5, noise(2, 7, 3, 2, 4)
    expected = np.zeros((2, 7, 3, 8), np.float32)
    for index in np.ndindex(weights.shape):
        image, query, head, level, _ = index
        (height, width), (x, y) = sizes[level], places[index]
        feature_map = value[image, starts[level] :][: height * width, head].T.reshape(-1, height, width)
        expected[image, query, head] += weights[index] * bilinear(feature_map, y * height - 0.5, x * width - 0.5)
    expected = expected.reshape(2, 7, -1) if "MMCV" in op else expected
    SingleNode(op, [value, sizes, starts, places, weights]).check(device, [expected])
