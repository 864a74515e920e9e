// Routes the clock and `Math.random` through the runner, so that a resumed run sees what the first attempt saw.
import type { Bridge } from "./bridge.ts";

export function installClockAndRandom({ ask }: Bridge): void {
  const { apply, construct, defineProperty, getOwnPropertyDescriptor } = Reflect;
  const now = () => ask("now") as number;
  Math.random = () => ask("random") as number;

  const NativeDate = Date;
  const traps: ProxyHandler<DateConstructor> = Object.create(null);
  traps.apply = () => new NativeDate(now()).toString();
  traps.construct = (target, values, derived) => construct(target, values.length ? values : [now()], derived);
  Date.now = now;
  globalThis.Date = Date.prototype.constructor = new Proxy(NativeDate, traps);

  // Given no date, a formatter reads the clock itself.
  const formatter = Intl.DateTimeFormat.prototype;
  const { formatToParts } = formatter;
  const formatOf = getOwnPropertyDescriptor(formatter, "format")!.get!;
  formatter.formatToParts = function (date: unknown = now()) {
    return apply(formatToParts, this, [date]);
  };
  defineProperty(formatter, "format", {
    get() {
      const format = apply(formatOf, this, []);
      return (date: Date | number = now()) => format(date);
    },
  });

  const { Instant, Now } = Temporal;
  const instant = () => Instant.fromEpochMilliseconds(now());
  const zoned = (zone = Now.timeZoneId()) => instant().toZonedDateTimeISO(zone);
  Object.assign(Now, {
    instant,
    zonedDateTimeISO: zoned,
    plainDateTimeISO: (zone?: string) => zoned(zone).toPlainDateTime(),
    plainDateISO: (zone?: string) => zoned(zone).toPlainDate(),
    plainTimeISO: (zone?: string) => zoned(zone).toPlainTime(),
  });
}
