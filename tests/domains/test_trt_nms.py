"""The suppression plugins of TensorRT and MMDeploy, against NumPy."""

import numpy as np
import pytest
from helpers import make_model, node, noise
from single_node import SingleNode

import kilnrt


def overlap(a, b):
    common = np.prod((np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0))
    return common / (np.prod(a[2:] - a[:2]) + np.prod(b[2:] - b[:2]) - common)


def detect(boxes, scores, limit, agnostic, background):
    kept = []
    for index in np.argsort(-scores, None, "stable"):
        box, label = divmod(index, scores.shape[1])
        rivals = [other for other, its_label in kept if agnostic or its_label == label]
        if (
            scores[box, label] >= 0.7
            and label != background
            and all(overlap(boxes[box], boxes[other]) <= 0.3 for other in rivals)
        ):
            kept.append((box, label))
    return np.array(kept[:limit], int).reshape(-1, 2).T


@pytest.mark.parametrize(("agnostic", "anchored", "limit"), [(0, 0, 10), (1, 0, 200), (0, 1, 40)])
def test_efficient_nms(agnostic, anchored, limit, device):
    random = np.random.default_rng(0)
    anchors = np.concatenate([random.uniform(0, 20, (1, 50, 2)), random.uniform(4, 9, (1, 50, 2))], 2).astype(
        np.float32
    )
    changes, logits = noise(3, 50, 4) / 4, noise(3, 50, 3)
    logits[2] = -5
    centers, sizes = changes[..., :2] * anchors[..., 2:] + anchors[..., :2], np.exp(changes[..., 2:]) * anchors[..., 2:]
    boxes, scores = np.concatenate([centers - sizes / 2, centers + sizes / 2], 2), 1 / (1 + np.exp(-logits))
    attributes = {"score_threshold": 0.7, "iou_threshold": 0.3, "max_output_boxes": limit, "background_class": 1}
    attributes |= {"class_agnostic": agnostic, "box_coding": anchored, "score_activation": anchored, "domain": "TRT"}
    nms = node("EfficientNMS_TRT", ["b", "s", "anchors"][: 2 + anchored], "count boxes scores labels", **attributes)
    engine = kilnrt.build(
        make_model([nms], {"b": ["n", 50, 4], "s": ["n", 50, 3]}, constants={"anchors": anchors}), device
    )
    y = engine.run({"b": changes, "s": logits} if anchored else {"b": boxes, "s": scores})
    assert (y["boxes"].shape, y["count"].dtype, y["labels"].dtype) == ((3, limit, 4), np.int32, np.int32)
    for image in range(3):
        kept, labels = detect(boxes[image], scores[image], limit, agnostic, 1)
        assert y["count"][image] == [len(kept)]
        np.testing.assert_array_equal(y["labels"][image, : len(kept)], labels)
        np.testing.assert_allclose(y["boxes"][image, : len(kept)], boxes[image, kept], atol=1e-5)
        np.testing.assert_allclose(
            y["scores"][image], np.pad(scores[image, kept, labels], (0, limit - len(kept))), 1e-5
        )


def candidates(is_shared, scale):
    """Boxes [3, 40, 1 or 4, 4] and scores [3, 40, 4]. The last image has no good score."""
    random = np.random.default_rng(0)
    corners = random.uniform(-0.1, 0.7, (3, 40, 1 if is_shared else 4, 2))
    boxes = np.concatenate([corners, corners + random.uniform(0.2, 0.5, corners.shape)], 3) * scale
    return np.float32(boxes), np.float32(random.uniform(0, 1, (3, 40, 4)) * [[[1]], [[1]], [[0.1]]])


def suppress_each_class(boxes, scores, each_class, each_image, background, pixel):
    """The boxes, scores, labels and boxes' numbers of one image's detections, and their count."""
    found = []
    for label in set(range(scores.shape[1])) - {background}:
        column, kept = label % boxes.shape[1], []
        grown = boxes[:, column] + [0, 0, pixel, pixel]
        for box in np.argsort(-scores[:, label])[:each_class]:
            if scores[box, label] > 0.3 and all(overlap(grown[box], grown[other]) <= 0.3 for other in kept):
                kept.append(box)
        found += [(*boxes[box, column], scores[box, label], label, column * len(boxes) + box) for box in kept]
    found = sorted(found, key=lambda row: -row[4])[:each_image]
    rows = np.float32(found + [(0, 0, 0, 0, 0, -1, -1)] * (each_image - len(found)))
    return rows[:, :4], rows[:, 4], rows[:, 5], rows[:, 6], len(found)


def suppress(boxes, scores, *settings):
    return map(np.array, zip(*(suppress_each_class(*image, *settings) for image in zip(boxes, scores))))


@pytest.mark.parametrize(
    ("op", "is_shared", "each_class", "each_image", "background", "is_normalized", "is_caffe"),
    [
        ("BatchedNMS_TRT", 1, 40, 12, -1, 1, 1),
        ("BatchedNMSDynamic_TRT", 0, 10, 50, 1, 0, 1),
        ("BatchedNMSDynamic_TRT", 1, 100, 200, 0, 0, 0),
    ],
)
def test_batched_nms(op, is_shared, each_class, each_image, background, is_normalized, is_caffe, device):
    inputs = candidates(is_shared, 1 if is_normalized else 8)
    pixel = is_caffe and not is_normalized
    boxes, scores, labels, _, counts = suppress(*inputs, each_class, each_image, background, pixel)
    attributes = {"shareLocation": is_shared, "numClasses": 4, "backgroundLabelId": background, "topK": each_class}
    attributes |= {"keepTopK": each_image, "scoreThreshold": 0.3, "iouThreshold": 0.3, "clipBoxes": is_normalized}
    attributes |= {"isNormalized": is_normalized, "caffeSemantics": is_caffe, "plugin_version": "1"}
    counts = np.int32(counts[:, None] if "Dynamic" in op else counts)
    expected = [counts, boxes.clip(0, 1) if is_normalized else boxes, scores, labels]
    SingleNode(op, inputs, "nbsl", **attributes).check(device, expected)


@pytest.mark.parametrize(("is_shared", "each_class"), [(True, -1), (False, 10)])
def test_mmdeploy_nms(is_shared, each_class, device):
    inputs = candidates(is_shared, 8)
    boxes, scores, labels, numbers, _ = suppress(*inputs, each_class if each_class > 0 else None, 30, -1, 0)
    attributes = {"num_classes": 4, "topk": each_class, "keep_topk": 30, "score_threshold": 0.3, "iou_threshold": 0.3}
    attributes |= {"is_normalized": 0, "clip_boxes": 0, "background_label_id": -1, "return_index": 1}
    expected = [np.concatenate([boxes, scores[..., None]], 2), np.int32(labels), np.int32(numbers)]
    SingleNode("mmdeploy.TRTBatchedNMS", inputs, "dln", **attributes).check(device, expected)
