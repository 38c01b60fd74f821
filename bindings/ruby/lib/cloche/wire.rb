# frozen_string_literal: true

require "json"

module Cloche
  # Ruby's values to and from JSON and its run of bytes. A type is a Symbol, a Record's class, [ITEM] for a
  # list, a Hash of fields (whose default is a map's item), or nil where JSON's own will do.
  module Wire
    # uniffi's lengths are signed and of 32 bits.
    MOST_BYTES = (2**31) - 1

    class << self
      # An error names the place of a value, and never quotes it.
      def encode(value, type, bytes, place = nil)
        return span(value, bytes, place) if type == :bytes && !value.nil?

        case value
        when nil, true, false, Integer then value
        when String, Symbol then text(value.to_s, place)
        when Numeric then value.real? && value.finite? ? value.to_f : refuse(place, "is not finite", "give a number")
        when Array
          item = type.first if type.is_a?(Array)
          value.map { |each| encode(each, item, bytes, place) }
        when Hash, Record
          fields = fields_of(type)
          value.to_h.to_h do |key, each|
            key = text(key.to_s, place)
            [key, encode(each, fields[key.to_sym], bytes, place ? "#{place}.#{key}" : key)]
          end
        else
          return text(value.to_path, place) if value.respond_to?(:to_path)

          refuse(place, "cannot be of class #{value.class}", "give a string, a number, a list or a Hash")
        end
      end

      def decode(value, type, bytes)
        return if value.nil?

        case type
        when :bytes then bytes.byteslice(*value)
        when :text then bytes.byteslice(*value).force_encoding(Encoding::UTF_8).scrub
        when :symbol then value.to_sym
        when Array then value.map { |each| decode(each, type.first, bytes) }
        when Hash then value.transform_values { |each| decode(each, type.default, bytes) }
        when Class then type.new(**type::FIELDS.to_h { |name, field| [name, decode(value[name.name], field, bytes)] })
        else value
        end
      end

      def error(json)
        code, *words = JSON.parse(json).values_at("code", "message", "hint", "console")
        Error.const_get(code.split("_").map(&:capitalize).join, false).new(*words)
      end

      private

      def fields_of(type)
        return type::FIELDS if type.is_a?(Class)

        type.is_a?(Hash) ? type : Record::FIELDS
      end

      def span(value, bytes, place)
        refuse(place, "cannot be of class #{value.class}", "give a String") unless value.is_a?(String)
        refuse(place, "is larger than 2 GiB", "stream it") if bytes.bytesize + value.bytesize > MOST_BYTES
        [bytes.bytesize, value.bytesize].tap { bytes << value.b }
      end

      def text(value, place)
        # Under the C locale, this is how Ruby labels arguments and variables.
        is_unlabelled = value.encoding == Encoding::BINARY || value.encoding == Encoding::US_ASCII
        converted = begin
          is_unlabelled ? value.dup.force_encoding(Encoding::UTF_8) : value.encode(Encoding::UTF_8)
        rescue EncodingError
          nil # Its message quotes part of the value.
        end
        converted&.valid_encoding? ? converted : refuse(place, "is not UTF-8", "pass other bytes through stdin or a file")
      end

      def refuse(place, problem, hint) = raise(Error::InvalidArgument.new("`#{place}` #{problem}", hint))
    end
  end
end
