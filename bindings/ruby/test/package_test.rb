# frozen_string_literal: true

require_relative "helper"

class PackageTest < ClocheTest
  GEM = Gem.loaded_specs.fetch("cloche").gem_dir

  def test_the_command_runs
    assert_equal "hello\n", IO.popen(["#{Gem.dir}/bin/cloche", "run", "--", "echo", "hello"], err: File::NULL, &:read)
  end

  def test_the_kernel_has_its_notice
    assert_includes File.read("#{GEM}/licenses/kernel.md"), "GPL-2.0"
  end

  def test_a_missing_or_broken_library_is_named
    Dir.mktmpdir do |folder|
      assert_match(/#{folder}.* has no .*RuntimeMissing/, ruby('require "cloche"', { "CLOCHE_RUNTIME" => folder }, &:read))
      File.write("#{folder}/libcloche_native.so", "")
      assert_match(/cannot be used.*RuntimeMissing/, ruby('require "cloche"', { "CLOCHE_RUNTIME" => folder }, &:read))
    end
  end

  def test_a_library_of_another_release_is_refused
    script = 'require "cloche/version"; Cloche.send(:remove_const, :VERSION); Cloche::VERSION = "9.9.9"; require "cloche"'
    assert_includes ruby(script, &:read), "is of release #{Cloche::VERSION}, and this gem of 9.9.9"
  end
end
