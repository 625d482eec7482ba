"""The short program that runs an export with NMS in plain ONNX Runtime or OpenVINO."""

from pathlib import Path

from detection.data.class_names import display_names
from detection.models.exported.own_export import OwnExport
from detection.processing.preprocessing import ZERO_PADDING, Preprocessing

_ROUNDINGS = {
    "nearest": "round(side * scale)",
    "up": "math.ceil(round(side * scale, 6))",
    "down": "int(round(side * scale, 6))",
}


def script_for(
    path: Path, description: OwnExport, classes: int, channels: int, batch_size: int
) -> str:
    """Writes it for the file at `path`. It prepares an image exactly as yolometer does."""
    how = description.preprocessing or Preprocessing.of_yolov4(description.resize)
    names = display_names(tuple(description.class_names) or None, classes)
    is_padded = how.resize in ("letterbox", "rect")
    imports = ["cv2", "numpy as np", "onnxruntime"]
    imports += ["math"] * is_padded + ["PIL.Image"] * how.filter.startswith("pillow")
    image = 'cv2.imread("photo.jpg")'
    image = image if channels == 3 else f"cv2.cvtColor({image}, cv2.COLOR_BGR2GRAY)"
    lines = [
        f"import {', '.join(imports)}",
        f"names = {list(names)!a}" if names else f"names = range({classes})",
        f"model = onnxruntime.InferenceSession({str(path)!a})"
        f"  # or: openvino.compile_model({str(path)!a})",
        f"image = {image}",
        "height, width = image.shape[:2]",
        *_sides(description, how),
        f"pixels = {_resized(how)}" + (".reshape(h, w, 1)" if channels == 1 else ""),
    ]
    padding = "[(top, H - h - top), (left, W - w - left), (0, 0)]"
    if is_padded and how.padding != ZERO_PADDING:
        lines.append(f"pixels = np.pad(pixels, {padding}, constant_values={how.padding})")
    lines.append(f"pixels = {_values(description, how)}")
    if is_padded and how.padding == ZERO_PADDING:
        lines.append(f"pixels = np.pad(pixels, {padding})")
    is_float = description.input == "float32"
    planes = "pixels.transpose(2, 0, 1)" if is_float else "pixels"
    kind = "np.float32" if is_float else "np.uint8"
    corner = " - [left, top] * 2" if is_padded else ""
    is_cut = is_padded and how.rounding == "down"
    factor = "/ scale" if is_cut else "* ([width / w, height / h] * 2)"
    lines += [
        f"batch = np.array([{planes}]{f' * {batch_size}' * (batch_size > 1)}, {kind})",
        'outputs = model.run(None, {"images": batch})  # or: model(batch).to_tuple()',
        "boxes, scores, labels, count = (output[0] for output in outputs)",
        f"boxes = ((boxes{corner}) {factor}).clip(0, [width, height] * 2)",
        "for box, score, label in zip(boxes[:count], scores, labels):",
        '    print(names[label], f"{score:.3f}", box.round(1))  # x1, y1, x2, y2',
    ]
    return (
        "\n".join(x for x in lines if x != "pixels = pixels").replace("(boxes) ", "boxes ") + "\n"
    )


def script_with_tiles(path: Path) -> str:
    """Writes the program for a file with tiles, which are cut and merged outside its graph."""
    return (
        "import detection\n"
        f'found = detection.Detector.load({str(path)!a})("photo.jpg")\n'
        "for name, score, box in zip(found.names, found.scores, found.boxes):\n"
        '    print(name, f"{score:.3f}", box.round(1))  # x1, y1, x2, y2\n'
    )


def as_program(script: str, path: Path) -> str:
    """Makes the script one that lies beside the file, and takes an image's path as its argument."""
    imports, rest = script.replace(ascii(str(path)), "file").split("\n", 1)
    beside = f"file = pathlib.Path(__file__).with_name({path.name!a})"
    rest = rest.replace('("photo.jpg")', "(sys.argv[1])")
    return f"# Usage: python deploy.py IMAGE\n{imports}, pathlib, sys\n{beside}\n{rest}"


def _sides(description: OwnExport, how: Preprocessing) -> list[str]:
    """Sets w and h, the resized image's sides, and where it is padded W, H, left and top."""
    size, stride = description.image_size, description.coarsest_stride
    if size is None or how.resize == "none":
        return ["w, h = width, height"]
    if how.resize == "stretch":
        return [f"w, h = {size.width}, {size.height}"]
    if how.resize == "short-side":
        longest = f"{how.long_side} / max(width, height)" if how.long_side else "np.inf"
        side = "int(side * scale)"
        if how.rounding != "down":
            side = "round(side * scale) if side == min(width, height) else int(side * scale + 1e-6)"
        side = side if stride == 1 else f"({side}) // {stride} * {stride}"
        return [
            f"scale = min({min(size)} / min(width, height), {longest})",
            f"w, h = ({side} for side in (width, height))",
        ]
    canvas = f"{size.width}, {size.height}"
    if how.resize == "rect":
        canvas = f"(math.ceil(side / {stride} + 0.5) * {stride} for side in (w, h))"
    return [
        f"scale = min({size.width} / width, {size.height} / height)",
        f"w, h = (max({_ROUNDINGS[how.rounding]}, 1) for side in (width, height))",
        f"W, H = {canvas}",
        f"left, top = {'(W - w) // 2, (H - h) // 2' if how.alignment == 'centre' else '0, 0'}",
    ]


def _resized(how: Preprocessing) -> str:
    if how.filter.startswith("pillow"):
        name = how.filter.removeprefix("pillow-").upper()
        return f"np.array(PIL.Image.fromarray(image).resize((w, h), PIL.Image.{name}))"
    interpolation = {
        "area": "cv2.INTER_AREA if max(w, h) < max(width, height) else cv2.INTER_LINEAR",
        "bicubic": "cv2.INTER_CUBIC",
    }.get(how.filter)
    return f"cv2.resize(image, (w, h){f', interpolation={interpolation}' * bool(interpolation)})"


def _values(description: OwnExport, how: Preprocessing) -> str:
    """OpenCV reads BGR."""
    is_float = description.input == "float32"
    is_bgr = how.channel_order == "bgr" if is_float else description.input == "uint8-bgr"
    pixels = "pixels" if is_bgr else "pixels[..., ::-1]"
    if not is_float:
        return pixels
    pixels += "" if how.scale == 1 else f" / {1 / how.scale:.7g}"
    if any(how.mean) or set(how.std) != {1}:
        return f"({pixels} - {list(how.mean)}) / {list(how.std)}"
    return pixels
