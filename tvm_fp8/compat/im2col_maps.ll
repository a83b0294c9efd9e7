; Calls cuTensorMapEncodeIm2col. It is looked up at run time, so that a library links with no driver.

@driver = private constant [13 x i8] c"libcuda.so.1\00"
@name = private constant [24 x i8] c"cuTensorMapEncodeIm2col\00"
@found = internal global ptr null, align 8

declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)

define linkonce_odr hidden i32 @tvm_fp8_encode_im2col(
    ptr %map, i32 %type, i32 %rank, ptr %data, ptr %extents, ptr %strides, ptr %lower, ptr %upper, i32 %channels,
    i32 %pixels, ptr %steps, i32 %interleave, i32 %swizzle, i32 %promotion, i32 %fill) {
start:
  %known = load atomic ptr, ptr @found monotonic, align 8
  %is.new = icmp eq ptr %known, null
  br i1 %is.new, label %open, label %call
open:
  %library = call ptr @dlopen(ptr @driver, i32 1)  ; RTLD_LAZY
  %has.driver = icmp ne ptr %library, null
  br i1 %has.driver, label %search, label %missing
search:
  %symbol = call ptr @dlsym(ptr %library, ptr @name)
  store atomic ptr %symbol, ptr @found monotonic, align 8
  %has.symbol = icmp ne ptr %symbol, null
  br i1 %has.symbol, label %call, label %missing
call:
  %encode = phi ptr [%known, %start], [%symbol, %search]
  %status = call i32 %encode(
    ptr %map, i32 %type, i32 %rank, ptr %data, ptr %extents, ptr %strides, ptr %lower, ptr %upper, i32 %channels,
    i32 %pixels, ptr %steps, i32 %interleave, i32 %swizzle, i32 %promotion, i32 %fill)
  ret i32 %status
missing:
  ret i32 500  ; CUDA_ERROR_NOT_FOUND
}
