// Instructions on registers. Floats are worked out in double and rounded once.
#pragma once
#include "machine.h"

// Applies `f` to the raw bits of up to four sources, for each lane and each packed part.
template <class F> Handler lanewise(Type t, F f) {
  return [=](Step& s) {
    const Lanes &a = s.in(0), &b = s.in(1), &c = s.in(2), &d = s.in(3);
    Lanes r;
    LANES(l) r[l] = f(a[l], b[l], c[l], d[l]);
    if (t.parts == 2)
      LANES(l) r[l] = (r[l] & 0xFFFF) | f(a[l] >> 16, b[l] >> 16, c[l] >> 16, d[l] >> 16) << 16;
    s.out(0, r, s.any_undefined());
  };
}

inline double saturate(double x) { return x > 0 ? std::min(x, 1.0) : 0.0; }

inline Handler float_op(Opcode& op, Type t) {
  Rounding mode = op.rounding();
  bool ftz = op.take("ftz"), sat = op.take("sat"), nan = op.take("NaN");
  op.ignore({"approx", "full"});
  if (t.format == F64 && mode != NEAREST) throw Unsupported();
  auto make = [&](auto f) {
    if (t.format == F32 && mode == NEAREST && !ftz && !sat)  // most of the work, kept vectorised
      return lanewise(t, [=](u64 a, u64 b, u64 c, u64) -> u64 {
        auto get = [](u64 x) -> double { return std::bit_cast<float>(u32(x)); };
        return std::bit_cast<u32>(float(f(get(a), get(b), get(c))));
      });
    return lanewise(t, [=](u64 a, u64 b, u64 c, u64) {
      auto get = [&](u64 x) { return ftz ? t.flush(t.decode(x)) : t.decode(x); };
      double r = f(get(a), get(b), get(c));
      return t.encode(sat ? saturate(r) : ftz ? t.flush(r) : r, mode);
    });
  };
#define FLOAT(key, value) \
  if (op.name == key) return make([=](double a, double b, double c) -> double { return value; })
  if (op.name == "set") op.require({"eq"}), op.type();  // its result has the same type
  FLOAT("set", a == b);
  FLOAT("add", a + b);
  FLOAT("sub", a - b);
  FLOAT("mul", a * b);
  FLOAT("fma", std::fma(a, b, c));
  FLOAT("div", a / b);
  FLOAT("abs", std::fabs(a));
  FLOAT("neg", -a);
  FLOAT("copysign", std::copysign(b, a));
  FLOAT("min", nan && std::isunordered(a, b) ? NAN : std::fmin(a, b));
  FLOAT("max", nan && std::isunordered(a, b) ? NAN : std::fmax(a, b));
  FLOAT("rcp", 1 / a);
  FLOAT("sqrt", std::sqrt(a));
  FLOAT("rsqrt", 1 / std::sqrt(a));
  FLOAT("ex2", std::exp2(a));
  FLOAT("lg2", std::log2(a));
  FLOAT("sin", std::sin(a));
  FLOAT("cos", std::cos(a));
  FLOAT("tanh", std::tanh(a));
  throw Unsupported();
}

inline u64 field_of(Type t, u64 a, u64 start, u64 length) {
  if (!length) return 0;
  if (start >= u64(t.bits)) return t.format == SIGNED ? i64(a) >> 63 : 0;
  return Type{t.format, int(std::min(length, t.bits - start))}.extend(a >> start);
}

inline u64 with_field(u64 field, u64 base, u64 start, u64 length) {
  if (start > 63 || !length) return base;
  u64 mask = ~u64(0) >> (64 - std::min<u64>(length, 64)) << start;
  return (base & ~mask) | (field << start & mask);
}

inline u64 permute(u64 bytes, u64 selector) {
  u64 r = 0;
  for (int i = 0; i < 4; i++, selector >>= 4) {
    u8 byte = bytes >> 8 * (selector & 7);
    r |= u64(u8(selector & 8 ? int8_t(byte) >> 7 : byte)) << 8 * i;
  }
  return r;
}

inline u64 truth_table(u64 a, u64 b, u64 c, u64 table) {
  u64 r = 0;
  for (int i = 0; i < 8; i++)
    if (table >> i & 1) r |= (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c);
  return r;
}

inline Handler integer_op(Opcode& op, Type t) {
  bool sign = t.format == SIGNED;
#define INTEGER(key, value)                                   \
  if (op.name == key)                                         \
  return lanewise(t, [=](u64 x, u64 y, u64 c, u64 d) -> u64 { \
    [[maybe_unused]] u64 a = t.extend(x), b = t.extend(y);    \
    return value;                                             \
  })
  if (op.name == "mul" || op.name == "mad") {
    u64 addend = op.name == "mad" ? ~u64(0) : 0;
    if (op.require({"hi", "lo", "wide"})) INTEGER(op.name, a * b + (c & addend));
    INTEGER(op.name, u64((sign ? __int128(i64(a)) * i64(b) : (unsigned __int128)a * b) >> t.bits) +
                         (c & addend));
  }
  if (op.name == "shf") {
    bool left = op.require({"r", "l"}), wrap = op.require({"clamp", "wrap"});
    auto by = [=](u32 n) { return wrap ? n & 31 : std::min(n, 32u); };
    INTEGER("shf", left ? (b << 32 | a) << by(c) >> 32 : (b << 32 | a) >> by(c));
  }
  INTEGER("add", x + y);
  INTEGER("sub", x - y);
  INTEGER("neg", -x);
  INTEGER("abs", i64(a) < 0 ? -a : a);
  INTEGER("div", !b ? ~u64(0) : !sign ? a / b : i64(b) == -1 ? -a : i64(a) / i64(b));
  INTEGER("rem", !b ? ~u64(0) : !sign ? a % b : i64(b) == -1 ? 0 : i64(a) % i64(b));
  INTEGER("min", (sign ? i64(a) < i64(b) : a < b) ? a : b);
  INTEGER("max", (sign ? i64(a) < i64(b) : a < b) ? b : a);
  INTEGER("and", x & y);
  INTEGER("or", x | y);
  INTEGER("xor", x ^ y);
  INTEGER("not", ~x);
  INTEGER("shl", u32(y) > 63 ? 0 : a << u32(y));
  INTEGER("shr", sign ? i64(a) >> std::min(u32(y), 63u) : u32(y) > 63 ? 0 : a >> u32(y));
  INTEGER("bfe", field_of(t, a, y & 255, c & 255));
  INTEGER("bfi", with_field(a, b, c & 255, d & 255));
  INTEGER("prmt", permute(b << 32 | a, c));
  INTEGER("lop3", truth_table(a, b, c, d));
  INTEGER("popc", std::popcount(a));
  INTEGER("clz", std::countl_zero(a) - (64 - t.bits));
  throw Unsupported();
}

inline Handler convert(Opcode& op) {
  Type from = op.type(), to = op.type();
  int integral = op.choose({"rni", "rzi", "rmi", "rpi"});
  Rounding mode = op.rounding();
  if (from.parts > 1) throw Unsupported();
  if (!from.is_float() && !to.is_float())
    return lanewise(from, [=](u64 a, u64, u64, u64) { return to.extend(from.extend(a)); });
  bool ftz = op.take("ftz"), sat = op.take("sat");
  auto one = [=](u64 a) -> u64 {
    double x = from.is_float()         ? from.decode(a)
               : from.format == SIGNED ? double(i64(from.extend(a)))
                                       : double(from.extend(a));
    if (ftz && from.format == F32) x = from.flush(x);
    if (integral >= 0) x = whole(x, Rounding(integral));
    if (ftz && to.format == F32) x = to.flush(x);
    if (to.is_float()) return to.encode(sat ? saturate(x) : x, mode);
    if (std::isnan(x)) return to.bits == 64 || from.bits == 64 ? u64(1) << (to.bits - 1) : 0;
    bool sign = to.format == SIGNED;
    double limit = power_of_two(to.bits - sign);
    if (x >= limit) return to.mask() >> sign;
    return sign ? u64(i64(std::max(x, -limit))) : u64(std::max(x, 0.0));
  };
  return lanewise(from, [=](u64 a, u64 b, u64, u64) {
    return to.parts == 2 ? one(a) << 16 | one(b) : one(a);
  });
}

inline Handler compare(Opcode& op) {
  Type t = op.type();
  // The outcomes that make each test true. Bit 0: less, 1: equal, 2: greater, 3: unordered.
  int wanted = 1 + op.require({"lt", "eq", "le", "gt", "ne", "ge", "num", "nan", "ltu", "equ",
                               "leu", "gtu", "neu", "geu"});
  bool ftz = op.take("ftz");
  return [=](Step& s) {
    auto test = [=](auto a, auto b) {
      return wanted >> (a < b ? 0 : a == b ? 1 : a > b ? 2 : 3) & 1;
    };
    auto get = [=](u64 x) { return ftz ? t.flush(t.decode(x)) : t.decode(x); };
    for (int i = 0; i < s.targets; i++) {  // the second is the upper part's, or else the negation
      int shift = t.parts == 2 ? 16 * i : 0;
      Lanes r, a = s.in(0), b = s.in(1);
      if (t.is_float())
        LANES(l) r[l] = test(get(a[l] >> shift), get(b[l] >> shift));
      else if (t.format == SIGNED)
        LANES(l) r[l] = test(i64(t.extend(a[l])), i64(t.extend(b[l])));
      else
        LANES(l) r[l] = test(t.extend(a[l]), t.extend(b[l]));
      if (i && !shift)
        LANES(l) r[l] ^= 1;
      s.out(i, r, s.any_undefined());
    }
  };
}

inline u32 lanes_where(const Lanes& predicate) {
  u32 lanes = 0;
  LANES(l) lanes |= u32(predicate[l] & 1) << l;
  return lanes;
}

inline void choose_lanes(Step& s) {
  u32 first = lanes_where(s.in(2));
  const Lanes &a = s.in(0), &b = s.in(1);
  Lanes r;
  LANES(l) r[l] = first >> l & 1 ? a[l] : b[l];
  s.out(0, r, s.undefined(2) | (s.undefined(0) & first) | (s.undefined(1) & ~first));
}

inline Handler move(Type t) {  // which may pack its sources, or unpack into its targets
  return [=](Step& s) {
    if (s.sources == 1 && s.targets == 1) return s.out(0, s.in(0), s.undefined(0));
    Type part{UNSIGNED, t.bits / (s.sources * s.targets)};
    Lanes packed = s.in(0), r;
    for (int i = 1; i < s.sources; i++)
      LANES(l) packed[l] = with_field(s.in(i)[l], packed[l], i * part.bits, part.bits);
    for (int i = 0; i < s.targets; i++) {
      LANES(l) r[l] = packed[l] >> i * part.bits;
      s.out(i, r, s.any_undefined());
    }
  };
}

inline Handler shuffle(Opcode& op) {
  int mode = op.require({"up", "down", "bfly", "idx"});
  op.ignore({"sync", "b32"});
  return [=](Step& s) {
    Lanes r, valid;
    u32 undefined = s.undefined(1);
    LANES(l) {
      int b = s.in(1)[l] & 31, clamp = s.in(2)[l] & 31, segment = s.in(2)[l] >> 8 & 31;
      int edge = (l & segment) | (clamp & ~segment);
      int from = std::array{l - b, l + b, l ^ b, (l & segment) | (b & ~segment)}[mode];
      if (!(valid[l] = mode ? from <= edge : from >= edge)) from = l;
      r[l] = s.in(0)[from];
      undefined |= ((s.undefined(0) | ~s.mask) >> from & 1) << l;
    }
    s.out(0, r, undefined);
    if (s.targets > 1) s.out(1, valid, 0);
  };
}

// The operations of redux, atom and red.
inline std::function<u64(u64, u64)> combiner(Opcode& op, Type t, bool ftz) {
  int which = op.require({"add", "min", "max", "and", "or", "xor", "exch"});
  if (t.is_float() && which) throw Unsupported();
  if (t.is_float())
    return [=](u64 a, u64 b) {
      auto flush = [=](double x) { return ftz && t.format == F32 ? t.flush(x) : x; };
      auto add = [=](u64 a, u64 b) {
        return t.encode(flush(flush(t.decode(a)) + flush(t.decode(b))));
      };
      return t.parts == 2 ? add(a, b) | add(a >> 16, b >> 16) << 16 : add(a, b);
    };
  return [=](u64 a, u64 b) {
    a = t.extend(a), b = t.extend(b);
    bool less = t.format == SIGNED ? i64(a) < i64(b) : a < b;
    return std::array{a + b, less ? a : b, less ? b : a, a & b, a | b, a ^ b, b}[which];
  };
}

inline Handler reduce(Opcode& op) {
  op.take("sync");
  auto combine = combiner(op, op.type(), false);
  return [=](Step& s) {
    Lanes r;
    u32 undefined = 0;
    ACTIVE(l, s.mask) {
      u32 members = s.in(1)[l] & s.mask;
      r[l] = s.in(0)[l];
      ACTIVE(other, members & ~(1u << l)) r[l] = combine(r[l], s.in(0)[other]);
      undefined |= u32((s.undefined(0) & members) != 0) << l;
    }
    s.out(0, r, undefined);
  };
}
