// The examples of a run's report. results/gallery.py describes the data.
const explorer = document.getElementById("explorer");
if (explorer) {
  const gallery = JSON.parse(explorer.dataset.gallery);
  const [NOTHING, OTHERS, MOST_SHOWN, MOST_CAPTIONS] = [-1, -2, 9, 6];
  const byId = (id) => document.getElementById(id);
  const slider = byId("threshold");
  const listed = (document.querySelector("table.confusion")?.dataset.categories ?? "").split(",").map(Number);

  // A choice has a title, the counts that its figures are of, and a test of which boxes it means.
  const everything = { title: "the most errors", counts: gallery.overall, means: () => true };
  const choiceOf = (button) => {
    const { class: category, slice, cell } = button.dataset;
    const title = button.title || button.textContent;
    if (category) {
      const counts = gallery.classes[category] ?? { objects: 0 };
      return { title, counts, means: (box) => box.category === Number(category) };
    }
    if (slice) {
      return { title, counts: gallery.slices[slice], means: (_, x) => x.slices.includes(Number(slice)) };
    }
    const [truth, found] = cell.split(",").map(Number);
    const is = (own, wanted) => own === wanted || (wanted === OTHERS && !listed.includes(own));
    const means = (box) => box.cell && is(box.cell[0], truth) && is(box.cell[1], found);
    const counts = gallery.classes[truth < 0 ? found : truth];
    const whose = counts ? gallery.names[truth < 0 ? found : truth] : "all classes";
    return { title, whose, counts: counts ?? gallery.overall, means, isCell: true };
  };

  const boxesOf = (picture, threshold) => [
    ...picture.objects.map(([x, y, width, height, category, score, seen]) => ({
      x, y, width, height, category,
      verdict: score >= threshold ? "found" : "missed",
      cell: seen < threshold && [category, NOTHING],
      caption: gallery.names[category],
    })),
    ...picture.detections
      .filter((row) => row[5] >= threshold)
      .map(([x, y, width, height, category, score, isHit, truth]) => ({
        x, y, width, height, category,
        verdict: isHit ? "right" : "wrong",
        cell: [truth, category],
        caption: `${gallery.names[category]} ${score.toFixed(2)}`,
      })),
  ];
  const isError = (box) => box.verdict === "missed" || box.verdict === "wrong";

  const shape = (name, attributes, ...children) => {
    const node = document.createElementNS("http://www.w3.org/2000/svg", name);
    for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
    node.append(...children);
    return node;
  };

  let choice, threshold, pictures;

  const figureOf = (picture) => {
    const [width, height] = picture.size;
    const boxes = boxesOf(picture, threshold);
    const meant = boxes.filter((box) => choice.means(box, picture));
    const frames = boxes.map((box) => {
      const { x, y, width, height } = box;
      const kind = box.verdict + (meant.includes(box) ? "" : " faint");
      return shape("rect", { x, y, width, height, class: kind }, shape("title", {}, box.caption));
    });
    const named = meant.filter((box) => choice.isCell || isError(box));
    const places = [];
    for (const box of named.sort((a, b) => b.width * b.height - a.width * a.height)) {
      const length = 8 * box.caption.length; // about its width
      const [x, y] = [Math.max(Math.min(box.x, width - length), 0), Math.max(box.y - 4, 14)];
      const covers = (other) => Math.abs(y - other.y) < 15 && x < other.x + other.length && other.x < x + length;
      if (places.length < MOST_CAPTIONS && !places.some(covers)) places.push({ x, y, length, box });
    }
    const captions = places.map(({ x, y, box }) => shape("text", { x, y, class: box.verdict }, box.caption));
    const count = (verdict) => meant.filter((box) => box.verdict === verdict).length;
    const where = picture.crop ? `, from (${picture.crop.slice(0, 2).join(", ")})` : "";
    const figure = document.createElement("figure");
    const caption = document.createElement("figcaption");
    caption.textContent = `${picture.name}${where}: true positives ${count("right")}, ` +
      `false negatives ${count("missed")}, false positives ${count("wrong")}`;
    const image = shape("image", { width, height, href: `data:image/jpeg;base64,${picture.jpeg}` });
    const inner = shape("svg", { width, height }, image, ...frames, ...captions); // which clips them
    figure.append(shape("svg", { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": picture.name }, inner), caption);
    return figure;
  };

  const draw = (value) => {
    slider.value = threshold = value;
    const at = gallery.thresholds.indexOf(threshold);
    const { objects, true_positives, false_positives } = choice.counts;
    const [hits, wrong] = [true_positives?.[at] ?? 0, false_positives?.[at] ?? 0];
    const ratio = (whole) => (whole ? (hits / whole).toFixed(3) : "-");
    byId("figures").textContent = `${threshold}: precision ${ratio(hits + wrong)}, recall ${ratio(objects)}` +
      (choice.whose ? `, for ${choice.whose}` : "");
    byId("examples").replaceChildren(...pictures.map(figureOf));
  };

  // The pictures are chosen once, so that they stay in place while the slider moves.
  const choose = (chosen, value) => {
    choice = chosen;
    const ranked = gallery.pictures
      .map((picture) => [picture, boxesOf(picture, value).filter((box) => choice.means(box, picture))])
      .filter(([, boxes]) => boxes.length)
      .sort(([, a], [, b]) => b.filter(isError).length - a.filter(isError).length || b.length - a.length);
    pictures = ranked.slice(0, MOST_SHOWN).map(([picture]) => picture);
    byId("shown").textContent = choice.title;
    byId("sample").textContent = `This page holds ${gallery.pictures.length} pictures` +
      (pictures.length ? "." : ", and none shows this.");
    draw(value);
  };

  slider.min = gallery.thresholds.find((value) => value === Math.round(100 * value) / 100 && value > 0);
  slider.addEventListener("input", () => draw(Number(slider.value)));
  byId("reset").addEventListener("click", () => choose(everything, gallery.threshold));
  for (const button of document.querySelectorAll("button.pick")) {
    button.addEventListener("click", () => {
      choose(choiceOf(button), button.dataset.cell ? gallery.confusion_threshold : threshold);
      explorer.querySelector("h2").focus();
      explorer.scrollIntoView();
    });
  }
  choose(everything, gallery.threshold);
}
