// Draws each `.plot` from its `data-points`, and updates it when the page refreshes.

const INTEGER_TICK_STEPS = [...Array(16).keys()].flatMap((power) => [1, 2, 5].map((n) => n * 10 ** power));
const plots = new Map();
const numberFormat = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const timeFormat = new Intl.DateTimeFormat(undefined, { hour: "2-digit", minute: "2-digit", hour12: false });
const dateFormat = new Intl.DateTimeFormat(undefined, { month: "short", day: "numeric" });
const DAY_SECONDS = 86400;
const getSize = (element) => ({ width: element.clientWidth, height: element.clientHeight });
const resizeObserver = new ResizeObserver((changes) => {
  for (const { target } of changes) plots.get(target)?.setSize(getSize(target));
});

function formatValue(element, value) {
  if (element.dataset.unit === "microdollars") return `$${numberFormat.format(value / 1e6)}`;
  if (element.dataset.unit !== "s" || value === 0) return numberFormat.format(value);
  const [length, unit] = [[3600, "h"], [60, "m"], [1, "s"]].find(([n]) => value >= n) ?? [0.001, "ms"];
  return numberFormat.format(value / length) + unit;
}

function createPlot(element, points) {
  // A canvas cannot read CSS variables, so the stylesheet passes colours in standard properties.
  const readColor = (property) => () => getComputedStyle(element)[property];
  const axis = {
    stroke: readColor("textDecorationColor"),
    font: `11px ${getComputedStyle(element).fontFamily}`,
    ticks: { show: false },
    gap: 4,
  };
  const updateReadout = (plot) => {
    const index = plot.cursor.idx;
    const value = plot.data[1][index];
    const time = plot.data[0][index] * 1000;
    const hasDate = plot.data[0].at(-1) - plot.data[0][0] > DAY_SECONDS;
    element.closest("figure").querySelector("output").value =
      value == null
        ? ""
        : `${hasDate ? dateFormat.format(time) : ""} ${timeFormat.format(time)} · ${formatValue(element, value)}`;
  };
  const options = {
    ...getSize(element),
    padding: [8, 16, 0, 0],
    legend: { show: false },
    cursor: { y: false, drag: { x: false } },
    hooks: { setCursor: [updateReadout] },
    scales: { y: { range: (_, low, high) => [0, high > 0 ? high * 1.15 : 1] } },
    axes: [
      {
        ...axis,
        size: 22,
        space: 56,
        incrs: [1, 2, 5, 10, 15, 30, 60, 120, 180, 360, 720, 1440, 2880, 10080, 20160].map((minutes) => minutes * 60),
        grid: { show: false },
        values: (_, times, _axis, _space, step) =>
          times.map((time) => (step < DAY_SECONDS ? timeFormat : dateFormat).format(time * 1000)),
      },
      {
        ...axis,
        size: (_, labels) => Math.max(32, 10 + 8 * Math.max(...(labels ?? []).map(({ length }) => length))),
        space: 26,
        ...(element.dataset.unit === "s" ? {} : { incrs: INTEGER_TICK_STEPS }),
        grid: { stroke: readColor("outlineColor"), width: 1 },
        values: (_, values) => values.map((value) => formatValue(element, value)),
      },
    ],
    series: [
      {},
      {
        width: 1.75,
        stroke: readColor("color"),
        fill: () => `color-mix(in srgb, ${readColor("color")()} 13%, transparent)`,
        // A value between two gaps has no line, so it gets a dot.
        points: {
          show: false,
          size: 5,
          fill: readColor("color"),
          filter: ({ data: [, values] }) =>
            [...values.keys()].filter((i) => values[i] != null && (values[i - 1] ?? values[i + 1]) == null),
        },
      },
    ],
  };
  resizeObserver.observe(element);
  return new uPlot(options, points, element);
}

export function drawCharts() {
  for (const [element, plot] of plots) {
    if (element.isConnected) continue;
    resizeObserver.unobserve(element);
    plot.destroy();
    plots.delete(element);
  }
  for (const element of document.querySelectorAll(".plot")) {
    const points = JSON.parse(element.dataset.points);
    if (plots.has(element)) plots.get(element).setData(points);
    else plots.set(element, createPlot(element, points));
  }
}

matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawCharts);
