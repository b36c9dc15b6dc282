// A zero, the count of workgroups, the launch's sizes, and where tensors start in a shared binding.
@group(0) @binding(0) var<uniform> launch: array<vec4u, 256>;

// A WGSL compiler may reassociate, and assume that nothing is infinite or NaN. So it must not know
// where an operand comes from, and floats are compared as integers.
fn hidden(x: f32) -> f32 {
    return with_bits(bitcast<u32>(x));
}

// For the other operand, or x - x would be 0 for an infinity.
fn hidden_apart(x: f32) -> f32 {
    return bitcast<f32>(bitcast<u32>(x) + launch[0].x);
}

fn with_bits(bits: u32) -> f32 {
    return bitcast<f32>(bits ^ launch[0].x);
}

fn magnitude(x: f32) -> u32 {
    return bitcast<u32>(x) & 0x7fffffffu;
}

fn signed_as(x: f32, model: f32) -> f32 {
    return bitcast<f32>(magnitude(x) | (bitcast<u32>(model) & 0x80000000u));
}

fn is_nan(x: f32) -> bool {
    return magnitude(x) > 0x7f800000u;
}

fn is_normal(x: f32) -> bool {
    return magnitude(x) - 0x800000u < 0x7f000000u;
}

// Its place among the floats. Both zeros have 0.
fn rank(x: f32) -> i32 {
    let sign = bitcast<i32>(x) >> 31u;
    return (i32(magnitude(x)) ^ sign) - sign;
}

fn significand(x: f32) -> u32 {
    return (bitcast<u32>(x) & 0x7fffffu) | 0x800000u;
}

fn exponent(x: f32) -> i32 {
    return i32(magnitude(x) >> 23u) - 127;
}

fn power_of_two(n: i32) -> f32 {
    return with_bits(u32(n + 127) << 23u);
}

// WGSL's division may be off by 2.5 ulp. The remainder in integers corrects that, and its sign is
// the last bit, so the conversion rounds as IEEE 754 does.
fn quotient(a: f32, b: f32) -> f32 {
    let sign = bitcast<f32>(bitcast<u32>(a) ^ bitcast<u32>(b));
    let x = significand(a);
    let y = significand(b);
    let guess = u32(f32(x) / f32(y) * 33554432.0f);
    let q = guess + u32(i32(round(f32(i32((x << 25u) - guess * y)) / f32(y))));
    let odd = 2u * q + u32(clamp(i32((x << 25u) - q * y), -1, 1));
    let n = max(exponent(a) - exponent(b) - 26, -252);
    let rounded = hidden(f32(odd) * power_of_two(n >> 1u)) * power_of_two(n - (n >> 1u));
    let special = select(hidden(a) / hidden_apart(b), a, magnitude(a) == 0x7f800000u && is_normal(b));
    return signed_as(select(special, rounded, is_normal(a) & is_normal(b)), sign);
}

// Likewise.
fn root(a: f32) -> f32 {
    let x = significand(a) << u32(exponent(a) & 1);
    let guess = u32(sqrt(f32(x) * 33554432.0f));
    let q = guess + u32(i32(round(f32(i32((x << 25u) - guess * guess)) / f32(2u * guess))));
    let odd = 2u * q + u32(clamp(i32((x << 25u) - q * q), -1, 1));
    let rounded = f32(odd) * power_of_two((exponent(a) >> 1u) - 25);
    let special = select(a, sqrt(hidden(a)), magnitude(a) - 1u < 0x7fffffu);
    return select(select(special, rounded, is_normal(a)), with_bits(0x7fc00000u), rank(a) < 0);
}

// Some drivers round twice from 2^31 on.
fn f32_of_u32(a: u32) -> f32 {
    return select(f32(i32(a)), 2.0f * f32(i32((a >> 1u) | (a & 1u))), a >= 0x80000000u);
}

fn widen_i32(x: i32) -> vec2u {
    return vec2u(u32(x), u32(x >> 31u));
}

fn add_64(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x));
}

fn sub_64(a: vec2u, b: vec2u) -> vec2u {
    return vec2u(a.x - b.x, a.y - b.y - u32(a.x < b.x));
}

fn mul_64(a: vec2u, b: vec2u) -> vec2u {
    let x = vec2u(a.x & 0xffffu, a.x >> 16u);
    let y = vec2u(b.x & 0xffffu, b.x >> 16u);
    let first = x.y * y.x + ((x.x * y.x) >> 16u);
    let second = x.x * y.y + (first & 0xffffu);
    return vec2u(a.x * b.x, x.y * y.y + (first >> 16u) + (second >> 16u) + a.x * b.y + a.y * b.x);
}

fn less_u64(a: vec2u, b: vec2u) -> bool {
    return (a.y < b.y) | ((a.y == b.y) & (a.x < b.x));
}

fn less_i64(a: vec2u, b: vec2u) -> bool {
    return (i32(a.y) < i32(b.y)) | ((a.y == b.y) & (a.x < b.x));
}

fn shl_64(a: vec2u, count: u32) -> vec2u {
    let n = count & 31u;
    let near = vec2u(a.x << n, (a.y << n) | ((a.x >> 1u) >> (31u - n)));
    return select(near, vec2u(0u, near.x), count >= 32u);
}

fn shr_u64(a: vec2u, count: u32) -> vec2u {
    let n = count & 31u;
    let near = vec2u((a.x >> n) | ((a.y << 1u) << (31u - n)), a.y >> n);
    return select(near, vec2u(near.y, 0u), count >= 32u);
}

fn shr_i64(a: vec2u, count: u32) -> vec2u {
    let sign = vec2u(u32(i32(a.y) >> 31u));
    return shr_u64(a ^ sign, count) ^ sign;
}

// -a if the top bit of `sign` is set.
fn negated_64(a: vec2u, sign: u32) -> vec2u {
    return select(a, sub_64(vec2u(), a), sign >= 0x80000000u);
}

fn leading_zeros_64(a: vec2u) -> u32 {
    return select(countLeadingZeros(a.y), 32u + countLeadingZeros(a.x), a.y == 0u);
}

fn divide_u64(a: vec2u, b: vec2u) -> vec2u {
    if (a.y | b.y) == 0u { return vec2u(a.x / b.x, 0u); }
    var rest = a;
    var q = vec2u();
    for (var n = i32(leading_zeros_64(b)) - i32(leading_zeros_64(a)); n >= 0; n--) {
        let part = shl_64(b, u32(n));
        let fits = !less_u64(rest, part);
        rest = select(rest, sub_64(rest, part), fits);
        q = shl_64(q, 1u) | vec2u(u32(fits), 0u);
    }
    return q;
}

fn divide_i64(a: vec2u, b: vec2u) -> vec2u {
    return negated_64(divide_u64(negated_64(a, a.y), negated_64(b, b.y)), a.y ^ b.y);
}

// The top 31 bits, of which the last says if any below them is set.
fn f32_of_u64(a: vec2u) -> f32 {
    let zeros = min(leading_zeros_64(a), 63u);
    let top = shl_64(a, zeros);
    let odd = (top.y >> 1u) | u32((top.x | (top.y & 1u)) != 0u);
    return f32(odd) * power_of_two(33 - i32(zeros));
}

fn f32_of_i64(a: vec2u) -> f32 {
    return signed_as(f32_of_u64(negated_64(a, a.y)), bitcast<f32>(a.y));
}

// For a number that is in range.
fn truncated_64(x: f32) -> vec2u {
    let size = shr_u64(vec2u(0u, significand(x) << 8u), u32(63 - max(exponent(x), 0)));
    return select(negated_64(size, bitcast<u32>(x)), vec2u(), exponent(x) < 0);
}
