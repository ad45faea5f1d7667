# PolyU: 100 real pairs in RGB.
# Other weights: crwkv-sr test -opt polyu --force_yml path:pretrain_network_g=FILE
name: polyu
model_type: RestorationModel
scale: 1
num_gpu: auto

datasets:
  test:
    name: PolyU
    type: RestorationDataset
    dataroot_gt: datasets/PolyU/gt
    dataroot_lq: datasets/PolyU/noisy

path:
  pretrain_network_g: denoise

val:
  baseline: true
  save_img: false
  metrics:
    psnr: {type: calculate_psnr, crop_border: 0}
    ssim: {type: calculate_ssim, crop_border: 0}
    psnr_y: {type: calculate_psnr, crop_border: 0, test_y_channel: true}
    ssim_y: {type: calculate_ssim, crop_border: 0, test_y_channel: true}
