# GoPro: 1,111 pairs of blurred and sharp frames, in RGB.
# With no weights it scores the input: crwkv-sr test -opt gopro -m FILE
name: gopro
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: GoPro
    type: RestorationDataset
    dataroot_gt: datasets/GoPro/test/target
    dataroot_lq: datasets/GoPro/test/input

path:
  pretrain_network_g: ~

val:
  baseline: true
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim, crop_border: 0} # the 2-D window, on each channel
    ssim_3d: {type: calculate_ssim_3d, crop_border: 0} # what MATLAB's `ssim` gives for RGB
