// Lets Arm NN's GpuAcc, under qemu, run its OpenCL kernels on the host's CPU. Mesa's Rusticl has float16 for that.
// With -DSERVER this is the host's end; without, it is the guest's libOpenCL.so. They talk over the descriptors CL_IN
// and CL_OUT. A call is its name and ten arguments, each a value or a buffer that is copied there and back.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  long value, size;
} Argument;  // With a size, the value is a pointer.

typedef struct {
  char name[48];
  Argument at[10];
} Call;

static FILE *in, *out;

static void get(void* data, long size) {
  if (size && fread(data, size, 1, in) != 1) exit(0);
}

static void put(const void* data, long size) { fwrite(data, 1, size, out); }

#ifdef SERVER
int main(void) {
  in = stdin;
  out = stdout;
  void* library = dlopen("libOpenCL.so.1", RTLD_NOW);
  for (Call call;; fflush(out)) {
    long a[10], source;
    get(&call, sizeof call);
    for (int i = 0; i < 10; ++i) {
      a[i] = call.at[i].size ? (long)malloc(call.at[i].size) : call.at[i].value;
      get((void*)a[i], call.at[i].size);
    }
    int indirect = !strcmp(call.name, "clCreateProgramWithSource");  // It takes an array of strings.
    long (*function)(long, long, long, long, long, long, long, long, long, long) = dlsym(library, call.name);
    source = a[2];
    long result = function(a[0], a[1], indirect ? (long)&source : a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9]);
    put(&result, sizeof result);
    for (int i = 0; i < 10; ++i) {
      put((void*)a[i], call.at[i].size);
      if (call.at[i].size) free((void*)a[i]);
    }
  }
}
#else
static long forward(Call call, int constant) {  // constant: a bit for each buffer that must not be written back
  if (!in) {
    in = fdopen(atoi(getenv("CL_IN")), "r");
    out = fdopen(atoi(getenv("CL_OUT")), "w");
  }
  long result;
  put(&call, sizeof call);
  for (int i = 0; i < 10; ++i) put((void*)call.at[i].value, call.at[i].size);
  fflush(out);
  get(&result, sizeof result);
  for (int i = 0; i < 10; ++i) {
    void* spare = constant >> i & 1 ? malloc(call.at[i].size) : 0;
    get(spare ? spare : (void*)call.at[i].value, call.at[i].size);
    free(spare);
  }
  return result;
}

#define ARGUMENTS long a, long b, long c, long d, long e, long f, long g, long h, long i, long j
#define V(value) {value, 0}
#define P(pointer, size) {(long)(pointer), (pointer) ? (size) : 0}
#define CALL(name, constant, ...) forward((Call){#name, {__VA_ARGS__}}, constant)
#define FORWARD(name, constant, ...) \
  long name(ARGUMENTS) { return CALL(name, constant, __VA_ARGS__); }
#define COUNTED(kind)              \
  FORWARD(clRetain##kind, 0, V(a)) \
  FORWARD(clRelease##kind, 0, V(a))
#define INFO(kind) FORWARD(clGet##kind##Info, 0, V(a), V(b), V(c), P(d, c), P(e, 8))
#define DEVICE_INFO(kind) FORWARD(clGet##kind##Info, 0, V(a), V(b), V(c), V(d), P(e, d), P(f, 8))

COUNTED(Context)
COUNTED(CommandQueue)
COUNTED(Event)
COUNTED(Kernel)
COUNTED(MemObject)
COUNTED(Program)
INFO(Platform)
INFO(Context)
INFO(CommandQueue)
INFO(Kernel)
INFO(MemObject)
INFO(Program)
INFO(EventProfiling)
DEVICE_INFO(ProgramBuild)
DEVICE_INFO(KernelWorkGroup)
FORWARD(clGetPlatformIDs, 0, V(a), P(b, 8 * (int)a), P(c, 4))
FORWARD(clGetDeviceIDs, 0, V(a), V(2), V(c), P(d, 8 * (int)c), P(e, 4))  // The CPU answers for the GPU.
FORWARD(clCreateContext, 4, V(0), V(b), P(c, 8 * (int)b), V(0), V(0), P(f, 4))
FORWARD(clCreateContextFromType, 0, V(0), V(2), V(0), V(0), P(e, 4))
FORWARD(clCreateCommandQueue, 0, V(a), V(b), V(c), P(d, 4))
FORWARD(clCreateBuffer, 0, V(a), V(b), V(c), V(0), P(e, 4))
FORWARD(clCreateProgramWithSource, 4, V(a), V(1), P(*(char**)c, strlen(*(char**)c) + 1), V(0), P(e, 4))
FORWARD(clCreateKernel, 2, V(a), P(b, strlen((char*)b) + 1), P(c, 4))
FORWARD(clSetKernelArg, 8, V(a), V(b), V(c), P(d, c))
FORWARD(clWaitForEvents, 2, V(a), P(b, 8 * (int)a))
FORWARD(clFlush, 0, V(a))
FORWARD(clFinish, 0, V(a))
FORWARD(clEnqueueReadBuffer, 0, V(a), V(b), V(1), V(d), V(e), P(f, e))
FORWARD(clEnqueueWriteBuffer, 32, V(a), V(b), V(1), V(d), V(e), P(f, e))
static const long ONES[] = {1, 1, 1};  // Work groups must divide the range.
FORWARD(clEnqueueNDRangeKernel, 56, V(a), V(b), V(c), P(d, 8 * (int)c), P(e, 8 * (int)c), P(ONES, 24), V(0), V(0),
        P(i, 8))

long clBuildProgram(long program, long count, long devices, const char* given) {
  char options[strlen(given) + 4];
  sprintf(options, "-w %s", given);
  for (char* arm; (arm = strstr(options, "-cl-arm-"));) memset(arm, ' ', strcspn(arm, " "));
  return CALL(clBuildProgram, 8, V(program), V(0), V(0), P(options, sizeof options));
}

enum { DEVICE_NAME = 0x102B, DEVICE_VERSION = 0x102F, DEVICE_EXTENSIONS = 0x1030 };

// Poses as a Mali, to get a Mali's kernels.
long clGetDeviceInfo(long device, int what, long room, char* value, long* size) {
  const char* text = what == DEVICE_NAME         ? getenv("CL_NAME")
                     : what == DEVICE_VERSION    ? "OpenCL 1.2 "
                     : what == DEVICE_EXTENSIONS ? "cl_khr_fp16 cl_arm_non_uniform_work_group_size"
                                                 : 0;
  if (!text) return CALL(clGetDeviceInfo, 0, V(device), V(what), V(room), P(value, room), P(size, 8));
  if (value) strcpy(value, text);
  if (size) *size = strlen(text) + 1;
  return 0;
}

long clEnqueueMapBuffer(ARGUMENTS) {  // A copy, with its offset and size kept in front.
  long* copy = malloc(16 + f);
  copy[0] = e;
  copy[1] = f;
  int status = CALL(clEnqueueReadBuffer, 0, V(a), V(b), V(1), V(e), V(f), P(copy + 2, f));
  if (j) *(int*)j = status;
  return (long)(copy + 2);
}

long clEnqueueUnmapMemObject(long queue, long buffer, long* copy) {
  long status = CALL(clEnqueueWriteBuffer, 32, V(queue), V(buffer), V(1), V(copy[-2]), V(copy[-1]), P(copy, copy[-1]));
  free(copy - 2);
  return status;
}
#endif
