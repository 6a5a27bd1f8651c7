/* Ethos-U's ioctl structures, for a C compiler to lay out. EVENTS, NXP and INVOKED choose the revision. */
#include <linux/ioctl.h>
#include <stddef.h>
#include <stdint.h>

typedef uint32_t word;

struct capabilities {
    word version_status, version_minor, version_major, product_major;
    word arch_patch_rev, arch_minor_rev, arch_major_rev;
    word macs_per_cc, cmd_stream_version, custom_dma;
    word driver_patch_rev, driver_minor_rev, driver_major_rev;
};
struct buffer_create { word capacity; };
struct extent { word offset, size; };
struct untyped_network { word fd; };
struct network { word type; union { word fd, index; }; };

enum status { OK, ERROR, RUNNING, REJECTED, ABORTED, ABORTING };
struct settings { word events[EVENTS], cycle_count; };
struct counts { word events[EVENTS]; uint64_t cycle_count; };
struct result { enum status status; struct settings pmu_config; struct counts pmu_count; };
struct cancel { enum status status; };

struct inference {
    word ifm_count, ifm_fd[16], ofm_count, ofm_fd[16];
#if INVOKED
    struct {
        word flash_offset, arena_offset;
        word input_count, input_offset[16], input_size[16];
        word output_count, output_offset[16], output_size[16];
    } memory_layout;
#endif
#if NXP
    enum { MODEL, OPERATOR } inference_type;
#endif
    struct settings pmu_config;
};
