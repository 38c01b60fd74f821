# frozen_string_literal: true

# Loads the library, through the layer that uniffi generated.

require "ffi"

module Cloche
  begin
    require_relative "uniffi"
  rescue LoadError => e
    raise Runtime.missing("#{Runtime.library.inspect} cannot be used: #{e.message.lines.first.chomp}")
  end

  unless ClocheNative.version == VERSION
    raise Runtime.missing("#{Runtime.library.inspect} is of release #{ClocheNative.version}, and this gem of #{VERSION}")
  end

  ClocheNative.set_packaged_runtime(Runtime.folder.dup.force_encoding(Encoding::UTF_8))
end

# uniffi's own versions make an Integer of every byte, with the GVL held.
module ClocheNative
  RustBufferBuilder.prepend(Module.new do
    def write(value)
      reserve(value.bytesize) { @rust_buf.data.put_bytes(@rust_buf.len, value) unless value.empty? }
    end
  end)

  RustBufferBuilderMixin.singleton_class.prepend(Module.new do
    def write_bytes(builder, value)
      builder.pack_into(4, "l>", value.bytesize)
      builder.write(value)
    end
  end)
end
