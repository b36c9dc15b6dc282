// The matrix instructions: D = A B + C, of which each lane of a subgroup holds some elements.
//
// AMD's layouts are those that its Matrix Instruction Calculator prints. Apple documents none, so
// its layout is calibrated on another compiler's kernels, which have run on the hardware.
#pragma once

#include <math.h>
#include <string.h>

#include "fibers.h"

namespace shim {

struct Cell {
    unsigned row, column;
};

struct Layout {
    unsigned lanes, size, operands, sums;  // the last two count a lane's elements
    Cell (*in_a)(unsigned lane, unsigned element);
    Cell (*in_sums)(unsigned lane, unsigned element);
    bool is_b_transposed;  // whether B's transpose lies as A does, and not B itself
};

static Cell in_simdgroup(unsigned lane, unsigned element) {
    return {lane / 16 * 4 + lane / 2 % 4, lane / 8 % 2 * 4 + lane % 2 * 2 + element};
}

#define CELL(row, column) [](unsigned lane, unsigned element) { return Cell{row, column}; }

// In the order of `Unit`.
static const Layout LAYOUTS[] = {
    {32, 16, 16, 8, CELL(lane % 16, element), CELL(2 * element + lane / 16, lane % 16), true},
    {32, 16, 8, 8, CELL(lane % 16, element / 4 * 8 + lane / 16 * 4 + element % 4),
     CELL(lane / 16 * 8 + element, lane % 16), true},
    {64, 16, 4, 4, CELL(lane % 16, lane / 16 * 4 + element),
     CELL(lane / 16 * 4 + element, lane % 16), true},
    {32, 8, 2, 2, in_simdgroup, in_simdgroup, false},
};

static float element_of(const void *fragment, Format format, unsigned at) {
    if (format == Format::f32) return ((const float *)fragment)[at];
    unsigned bits = ((const unsigned short *)fragment)[at], wide = bits << 16;
    if (format == Format::f16) {
        unsigned sign = wide & 1u << 31, size = bits & 0x7FFF;
        if (size < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * size;
        wide = sign | ((size << 13) + ((size < 0x7C00 ? 112 : 224) << 23));
    }
    float value;
    memcpy(&value, &wide, sizeof value);
    return value;
}

// No vendor says in what order the products are added. Here it is one chain of FMAs.
static void multiply_across(const Fiber *lanes) {
    const Layout &layout = LAYOUTS[(int)lanes->fragments.unit];
    unsigned distinct = layout.size * layout.size / layout.operands;
    float a[16][16], b[16][16];
    for (unsigned lane = 0; lane < layout.lanes; lane++) {
        const Fragments &own = lanes[lane].fragments, &twin = lanes[lane % distinct].fragments;
        // On gfx11 the upper half of a wave repeats the lower half's 32 bytes of each operand.
        if (lane >= distinct && (memcmp(own.a, twin.a, 32) || memcmp(own.b, twin.b, 32))) {
            scheduler.thread = lanes + lane - fibers;
            fail("divergence", "lane %u must have the operands of lane %u", lane, lane % distinct);
        }
        for (unsigned element = 0; element < layout.operands; element++) {
            auto [row, column] = layout.in_a(lane, element);
            a[row][column] = element_of(own.a, own.format, element);
            float &cell = layout.is_b_transposed ? b[column][row] : b[row][column];
            cell = element_of(own.b, own.format, element);
        }
    }
    for (unsigned lane = 0; lane < layout.lanes; lane++)
        for (unsigned element = 0; element < layout.sums; element++) {
            auto [row, column] = layout.in_sums(lane, element);
            float &sum = lanes[lane].fragments.sums[element];
            for (unsigned k = 0; k < layout.size; k++) sum = fmaf(a[row][k], b[k][column], sum);
        }
}

}  // namespace shim
